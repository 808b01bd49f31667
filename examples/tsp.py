"""The travelling salesman, among cities that are drawn in the unit square.

python train.py --algo ppo_mask --env examples.tsp:Salesman
"""

import gymnasium as gym
import numpy as np

FEATURES = ("distance", "further", "from_home", "nearest_other", "second_other", "remoteness", "share_left")


class Salesman(gym.Env):
    """The tour starts and ends at city 0. An action is the next city."""

    def __init__(self, n_cities=20):
        self.n_cities = n_cities
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (n_cities, len(FEATURES)))
        self.action_space = gym.spaces.Discrete(n_cities)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        places = self.np_random.random((self.n_cities, 2))
        self.distances = np.linalg.norm(places[:, None] - places, axis=2)
        self.here, self.length = 0, 0.0
        self.unvisited = np.arange(self.n_cities) > 0
        return self._observe(), {}

    def step(self, city):
        self.length += self.distances[self.here, city]
        self.here = city
        self.unvisited[city] = False
        if self.unvisited.any():
            return self._observe(), 0.0, False, False, {}
        length = self.length + self.distances[city, 0]
        return np.zeros(self.observation_space.shape, np.float32), -length, True, False, {"length": length}

    def action_masks(self):
        return self.unvisited

    def get_state(self):
        return self.here, self.length, self.unvisited.copy()

    def set_state(self, state):
        self.here, self.length, self.unvisited = state[0], state[1], state[2].copy()

    def _observe(self):
        to_come = self.unvisited.copy()
        to_come[0] = True
        onwards = np.sort(self.distances[to_come], axis=0)  # For each city, its own 0 is first.
        obs = np.empty(self.observation_space.shape, np.float32)
        obs[:, 0] = self.distances[self.here]
        obs[:, 1] = obs[:, 0] - obs[self.unvisited, 0].min()
        obs[:, 2] = self.distances[0] - self.distances[0, self.here]
        obs[:, 3] = onwards[1]
        obs[:, 4] = onwards[min(2, len(onwards) - 1)]
        obs[:, 5] = onwards.sum(0) / len(onwards)
        obs[:, 6] = len(onwards) / self.n_cities
        return obs


def nearest_neighbour(obs, mask):
    return np.where(mask, obs[:, 0], np.inf).argmin()
