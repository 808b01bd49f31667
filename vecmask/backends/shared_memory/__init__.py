"""Step groups of envs, in this process or in workers, through shared buffers. Loads no torch."""
