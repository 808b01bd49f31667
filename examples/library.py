"""vecmask as a library: python examples/library.py"""

import gymnasium as gym

import vecmask

if __name__ == "__main__":
    venv = vecmask.MaskedSubprocVecEnv([lambda: gym.make("Taxi-v4")] * 4)
    model = vecmask.MaskablePPO("MlpPolicy", venv, n_steps=256, batch_size=256, learning_rate=3e-3, seed=0)
    result = vecmask.evaluate(model.learn(30_000), venv, n_episodes=20, deterministic=False)
    print(f"mean reward {result.mean_reward:.1f}, illegal actions {result.illegal_actions}")
    venv.close()
