"""The textbook rules for EnvPool's TSP-v1 and Knapsack-v1, to give to `vecmask evaluate`."""

import numpy as np


def nearest_neighbour(obs, mask):
    here = obs["coordinates"][max(obs["position"].item(), 0)]
    return np.where(mask, np.linalg.norm(obs["coordinates"] - here, axis=1), np.inf).argmin()


def value_for_weight(obs, mask):
    return np.where(mask, obs["values"] / obs["weights"], -1).argmax()
