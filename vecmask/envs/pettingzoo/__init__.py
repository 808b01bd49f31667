"""PettingZoo envs as Gymnasium envs, so that they travel on the same transport as any other.

`ParallelToGym` packs all the agents of a parallel env into one observation. `AECToGym` is one seat of a
turn-based game, with the opponents inside it.
"""
