"""A ReLU perceptron's forward pass, and its backward pass, as one call each on x86 CPUs.

A small update spends the lesser part of its time in matrix products, and the rest in the calls and casts around them.
In bf16 the products round their operands as they read them, and everything that is stored stays fp32.
"""
