"""`--vec-env subproc`: groups of envs in worker processes, which step into shared memory."""
