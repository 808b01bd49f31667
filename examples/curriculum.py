"""A curriculum: a callback makes the training envs harder as the agent improves.

python train.py --algo ppo_mask --env examples.curriculum:Lock -conf examples.curriculum

A lock opens after twelve right keys in a row, and gives no reward before that. Random play opens one in
half a million. So training starts with one key left to press, and moves the start back.
"""

import math

import gymnasium as gym
from stable_baselines3.common.callbacks import BaseCallback

CODE, KEYS = (2, 0, 3, 1, 0, 2, 1, 3, 2, 3, 0, 1), 4


class Lock(gym.Env):
    """`difficulty` is the number of keys left at the start.

    Its default is the real task. Evaluation, enjoy and `vecmask evaluate` have envs of their own, which
    the callback never touches, so every score is one of the real task.
    """

    def __init__(self, difficulty=None):
        self.action_space = gym.spaces.Discrete(KEYS)
        self.observation_space = gym.spaces.Discrete(len(CODE) + 1)
        self.set_difficulty(difficulty or len(CODE))

    def set_difficulty(self, difficulty):
        """It holds from the next episode on."""
        self.difficulty = difficulty

    def action_masks(self):
        """No key comes twice in a row."""
        return [self.place == 0 or key != CODE[self.place - 1] for key in range(KEYS)]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.start = len(CODE) - self.difficulty
        return self.place, {}

    def step(self, key):
        is_right = bool(key == CODE[self.place])
        self.place += is_right
        is_open = self.place == len(CODE)
        info = {"difficulty": len(CODE) - self.start}
        return self.place, float(is_open), is_open or not is_right, False, info


class Curriculum(BaseCallback):
    """Raises the difficulty by one when the last episodes at this one have reached `threshold` on average."""

    # It acts between rollouts only, so the workers may collect them by themselves, and hand them over whole.
    reads_locals = False
    due_at = math.inf

    def __init__(self, hardest, threshold=0.7, min_episodes=30):
        super().__init__()
        self.hardest, self.threshold, self.min_episodes = hardest, threshold, min_episodes

    def _on_rollout_start(self):
        # The level lives on the model, whose attributes are in every checkpoint. A callback's are not.
        level = getattr(self.model, "difficulty", 1)
        returns = [episode["r"] for episode in self.model.ep_info_buffer if episode["difficulty"] == level]
        if len(returns) >= self.min_episodes and sum(returns) / len(returns) >= self.threshold:
            level = min(level + 1, self.hardest)
        self.model.difficulty = level
        # Each time, since the envs are new after --resume or a worker's restart.
        self.training_env.env_method("set_difficulty", level)
        self.logger.record("curriculum/difficulty", level)

    def _on_step(self):
        return True


hyperparams = {
    "Lock": {
        "n_timesteps": 40_000,
        "n_envs": 8,
        "n_steps": 64,
        "batch_size": 128,
        "learning_rate": "lin_2e-3",  # At a steady rate, a policy that has solved it can drift off again.
        "ent_coef": "lin_0.05",
        "monitor_kwargs": {"info_keywords": ["difficulty"]},  # Puts it into each episode's record.
        "callback": {"examples.curriculum.Curriculum": {"hardest": len(CODE)}},
        "metrics": [],
    }
}
