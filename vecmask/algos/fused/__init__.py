"""A torch policy as the kernels see it. It stays the owner of the weights, which they use in place."""
