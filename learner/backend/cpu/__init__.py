"""A ReLU perceptron's forward pass, and its backward pass, as one call each on CPUs with AVX-512 BF16.

A small update spends a quarter of its time in matrix products, and the rest in the calls and casts around them.
Here the products round their operands to bf16 as they read them, and everything that is stored stays fp32.
"""
