"""Compiled maths for small MLPs. Nothing here loads torch.

On a net of this size, nearly all of torch's time goes into dispatching and recording operations, not into
arithmetic. `source/` has the kernels, for numba: start reading at `source/ppo.py`. `arguments.py` has what
they take, `library.py` compiles and calls them, and `cache.py` keeps their machine code.
"""
