"""Envs that are vectorised by their own library: EnvPool, and Gymnasium's vector envs.

An `Engine` hides how its library ends an episode. A `Batch` builds SB3's contract on any engine.
"""
