"""Fused kernels for x86 CPUs, which run a ReLU MLP's forward pass and its backward pass as one call each.

A small update spends less time in matrix products than in the calls and casts around them. In bf16 the products round
their operands as they read them, and everything that is stored stays fp32.
"""
