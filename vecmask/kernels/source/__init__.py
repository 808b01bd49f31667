"""The kernels, for numba. Only the compiler's process imports them.

They allocate nothing and check no index: the structs of `arguments.py` bring all the room that they need.
A matrix of activations is `(features, rows of the block)`, so every loop over a block's rows vectorises.
A conditional expression in such a loop is a select, which vectorises where a branch may not.
"""
