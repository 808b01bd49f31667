"""Generalised advantage estimation (Schulman et al., 2015, https://arxiv.org/abs/1506.02438)."""

from vecmask.kernels.arguments import Gae


def estimate_advantages(gae: Gae) -> int:
    """A[t] = delta[t] + gamma lambda A[t + 1],  delta[t] = r[t] + gamma V[t + 1] - V[t]"""
    n_steps, n_envs = gae.rewards.shape
    for env in range(n_envs):
        advantage, next_value, next_non_terminal = 0.0, gae.last_values[env], 1 - gae.last_starts[env]
        for t in range(n_steps - 1, -1, -1):
            delta = gae.rewards[t, env] + gae.gamma * next_value * next_non_terminal - gae.values[t, env]
            advantage = delta + gae.gamma * gae.gae_lambda * next_non_terminal * advantage
            gae.advantages[t, env] = advantage
            next_value, next_non_terminal = gae.values[t, env], 1 - gae.episode_starts[t, env]
    return 0
