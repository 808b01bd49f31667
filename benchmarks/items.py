"""`SetPolicy` beside hand-written rules, and beside the same net under sb3-contrib's MaskablePPO.

python -m benchmarks.items scores [--seeds 3] [--only TSP]
python -m benchmarks.items speed

For the scores, the shipped entries run side by side, each kept to one core.
"""

import argparse
import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np

from benchmarks.entries import diagnoses, spell, train
from benchmarks.report import measured_by, output_of, print_table
from examples.job_shop import JobShop
from vecmask.backends.cores import take_share, usable_cores

SHOP = "examples.job_shop:JobShop"
# env: (flags, the rules)
TASKS = {
    "TSP-v1": ("--vec-env envpool", ("examples.jumanji_rules.nearest_neighbour",)),
    "Knapsack-v1": ("--vec-env envpool", ("examples.jumanji_rules.value_for_weight",)),
}
EPISODES = 500


def row_of(env, runs):
    folders, seconds = zip(*runs, strict=True)
    _, rules = TASKS[env]
    words = "-m", "vecmask", "evaluate", *rules, "random", *folders, "--n-episodes", EPISODES, "--json"
    players = json.loads(output_of(*words))["players"]
    others, agents = players[: len(rules) + 1], players[len(rules) + 1 :]
    assert not any(player["illegal_actions"] for player in players)
    gains = [abs(agent["versus_first"]["difference"]) for agent in agents]
    return {
        "env": env,
        "agents": spell([agent["mean_reward"] for agent in agents]),
        "rules and random": ", ".join(f"{player['mean_reward']:.2f}" for player in others),
        "less the first rule": "; ".join(
            "{difference:.3f} [{low:.3f}, {high:.3f}]".format(**agent["versus_first"]) for agent in agents
        ),
        "share of it": f"{np.mean(gains) / abs(others[0]['mean_reward']):.2%}",
        "seconds": spell(seconds, ".0f"),
        "diagnoses": diagnoses(folders),
    }


def scores(seeds, only):
    with tempfile.TemporaryDirectory() as logs:
        with ThreadPoolExecutor(usable_cores()) as threads:
            take_share(1)
            started = {
                env: [
                    threads.submit(train, logs, env, "ppo_mask", flags.split(), seed + 1)
                    for seed in range(seeds)
                ]
                for env, (flags, _) in TASKS.items()
                if only in env
            }
        print_table([row_of(env, [run.result() for run in runs]) for env, runs in started.items()])


class NumberedPairs(gym.ActionWrapper):
    """sb3-contrib takes no table, so it gets each (job, machine) as one number."""

    def __init__(self):
        super().__init__(JobShop())
        self.action_space = gym.spaces.Discrete(self.env.action_space.nvec.prod())

    def action(self, action):
        return np.unravel_index(action, self.env.action_space.nvec)

    def action_masks(self):
        return self.env.action_masks().ravel()


def steps_per_second(env, library, threads, seconds=6):
    """With the settings of the shipped entries."""
    import sb3_contrib
    import torch
    from stable_baselines3.common.vec_env import DummyVecEnv

    import vecmask

    torch.set_num_threads(int(threads))
    settings = {"n_steps": 256, "batch_size": 256, "n_epochs": 3, "seed": 0}
    if env == SHOP:
        venv = (
            DummyVecEnv([NumberedPairs] * 16)
            if library == "stock"
            else vecmask.MaskedSubprocVecEnv([JobShop] * 16)
        )
    else:
        venv, settings["n_steps"] = vecmask.EnvPoolVecEnv(env, n_envs=128, seed=0), 40
        parts = {"item_keys": ["coordinates"], "index_keys": ["position", "trajectory.0"], "context_keys": []}
        settings["policy_kwargs"] = parts
    model = (sb3_contrib if library == "stock" else vecmask).MaskablePPO(vecmask.SetPolicy, venv, **settings)
    start = time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        model.learn(1, reset_num_timesteps=False)
    venv.close()
    return model.num_timesteps / elapsed


def speed():
    rows = []
    for env in ("TSP-v1", SHOP):
        stock, ours = (
            max(measured_by("benchmarks.items", "one", env, library, threads) for threads in (1, 2))
            for library in ("stock", "vecmask")
        )
        rows.append(
            {"env": env, "stock": f"{stock:,.0f}", "vecmask": f"{ours:,.0f}", "ratio": f"{ours / stock:.1f}x"}
        )
    print_table(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["scores", "speed", "one"])
    parser.add_argument("case", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", default="")
    args = parser.parse_args()
    if args.what == "one":
        print(json.dumps(steps_per_second(*args.case)))
    else:
        speed() if args.what == "speed" else scores(args.seeds, args.only)
