"""This tree's transport and learners beside another commit's, in alternating turns.

python -m benchmarks.against COMMIT [--turns 15] [--only taxi]
"""

import argparse
import shutil
import subprocess
import sys
import time
from functools import partial

import numpy as np

from benchmarks import envs, learner, transport
from benchmarks.report import ROOT, checked_out, print_table

TURN_SECONDS = 0.2


def stepping(name, *args, **kwargs):
    import vecmask

    venv = getattr(vecmask, name)(*args, **kwargs)
    venv.reset()
    if name == "MultiAgentVecEnv":
        return lambda: venv.step(
            {agent: masks.argmax(1) for agent, masks in venv.action_masks().items()}
        ), venv
    if not venv.has_attr("action_masks"):
        return lambda: venv.step(np.ones(venv.num_envs, int)), venv
    return lambda: venv.step(venv.action_masks().argmax(1)), venv


def learning(name, make, steps, backend="MaskedDummyVecEnv", policy="MlpPolicy", **settings):
    import vecmask

    venv = getattr(vecmask, backend)([make] * 4)
    model = getattr(vecmask, name)(policy, venv, seed=0, device="cpu", **settings)
    return lambda: model.learn(steps, reset_num_timesteps=False), venv


def simple_spread():
    from mpe2 import simple_spread_v4

    return simple_spread_v4.parallel_env()


def cases():
    """Each makes a function to time, and the VecEnv to close afterwards."""
    from torch import nn

    found = {}
    for case, (make, _, n_envs, n_workers, _) in transport.CASES.items():
        if n_workers is None:
            found[f"dummy: {case}"] = partial(stepping, "MaskedDummyVecEnv", [make] * n_envs)
        found[f"subproc: {case}"] = partial(
            stepping, "MaskedSubprocVecEnv", [make] * n_envs, n_workers=n_workers
        )
    for env_id in ("Pong-v5", "Knapsack-v1", "CartPole-v1"):
        found[f"envpool: {env_id}, 8 envs"] = partial(stepping, "EnvPoolVecEnv", env_id, 8)
    ppo = partial(learning, steps=1024, n_steps=256)
    return found | {
        "agents: simple_spread, 8 envs": partial(stepping, "MultiAgentVecEnv", [simple_spread] * 8),
        "ppo: Pendulum-v1": partial(ppo, "PPO", learner.PENDULUM),
        "ppo_mask: CartPole-v1": partial(ppo, "MaskablePPO", envs.MaskedCartPole),
        "ppo_mask: Taxi-v4": partial(ppo, "MaskablePPO", envs.taxi),
        "ppo_mask: Taxi-v4, subproc": partial(ppo, "MaskablePPO", envs.taxi, backend="MaskedSubprocVecEnv"),
        "ppo_mask: torch path": partial(
            learning, "MaskablePPO", envs.taxi, 256, n_steps=64, policy_kwargs={"activation_fn": nn.Softplus}
        ),
        "ppo_lstm_mask: Taxi-v4": partial(
            learning, "MaskableRecurrentPPO", envs.taxi, 128, policy="MlpLstmPolicy", n_steps=32, n_epochs=2
        ),
        "dqn_mask: Taxi-v4": partial(learning, "MaskableDQN", envs.taxi, 400, buffer_size=10_000),
    }


def serve():
    """Answer each line, a case's name, with its calls per second in one turn."""
    import torch

    torch.set_num_threads(1)
    current = venv = None
    for line in sys.stdin:
        if line != current:
            venv and venv.close()
            current, (call, venv) = line, cases()[line.strip()]()
            call()
        calls, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < TURN_SECONDS:
            call()
            calls += 1
        print("speed", calls / elapsed, flush=True)


def turn(server, case):
    print(case, file=server.stdin, flush=True)
    return float(next(line for line in server.stdout if line.startswith("speed")).split()[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--turns", type=int, default=15)
    parser.add_argument("--only", default="")
    args = parser.parse_args()
    with checked_out(args.commit) as other:
        shutil.copytree(ROOT / "benchmarks", other / "benchmarks", dirs_exist_ok=True)
        words = [sys.executable, "-c", "from benchmarks.against import serve; serve()"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        rows = []
        with (
            subprocess.Popen(words, cwd=ROOT, **pipes) as ours,
            subprocess.Popen(words, cwd=other, **pipes) as theirs,
        ):
            for case in (case for case in cases() if args.only.lower() in case.lower()):
                ratios = [turn(ours, case) / turn(theirs, case) for _ in range(args.turns)]
                low, median, high = np.quantile(ratios, [0.25, 0.5, 0.75])
                rows.append(
                    {
                        "case": case,
                        f"over {args.commit}": f"{median:.2f}x",
                        "quartiles": f"{low:.2f} to {high:.2f}",
                    }
                )
    print_table(rows)


if __name__ == "__main__":
    main()
