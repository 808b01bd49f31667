"""SB3 `VecEnv` classes, and the builder of the env stack."""
