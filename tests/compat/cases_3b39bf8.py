"""The runs, the grid and the study that are kept from commit 3b39bf8, and how they were made.

`python -m tests.compat.cases_3b39bf8 FOLDER` makes them, with whichever vecmask is installed.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

FIXTURES = Path(__file__).with_name("format_1_3b39bf8")
TOTAL, STOP_AT = 192, 96
_FLAGS = "--algo ppo_mask --eval-freq 48 --eval-episodes 4 --vec-env dummy --resume -f runs"
_PARAMS = (
    "-params n_envs:2 n_steps:24 batch_size:24 n_epochs:1 learning_rate:0.01 "
    "policy_kwargs:dict(net_arch=[8]) callback:tests.compat.plant.Interrupt"
)
_JOBS = "--env tests.compat.plant:Jobs"

COMMANDS = {
    "set_policy": f"{_JOBS} {_FLAGS} --seed 1 -n {TOTAL} {_PARAMS} policy:SetPolicy metrics:[cost] "
    "baselines:[tests.compat.plant.shortest,random]",
    "dependent": f"--env tests.compat.plant:Pairs {_FLAGS} --seed 1 -n {TOTAL} {_PARAMS}",
    "self_play": f"--env classic/tictactoe-v3 {_FLAGS} --seed 1 -n {TOTAL} {_PARAMS} opponent:self",
    "extended": f"{_JOBS} {_FLAGS} --seed 1 --name longer -n {TOTAL} {_PARAMS}",
    "grid": f"{_JOBS} {_FLAGS} --seeds 1 -n {TOTAL} {_PARAMS} baselines:tests.compat.plant.shortest "
    "--grid gamma:[0.9,1.0]",
    "study": f"{_JOBS} --algo ppo_mask -f runs -conf tune.yml -optimize --study-name jobs --seed 1 "
    "--sampler random --pruner none --no-optim-plots --vec-env dummy",
}

STUDY_CONFIG = """\
Jobs:
  n_timesteps: 96
  n_steps: 48
  batch_size: 48
  n_epochs: 1
  eval_episodes: 4
  objective: min cost
  baselines: tests.compat.plant.shortest
  callback: tests.compat.plant.Interrupt
  policy_kwargs: {net_arch: [8]}
  search:
    learning_rate: {low: 1e-3, high: 1e-2}
    others: keep
"""

SCRIPT = f"""\
import numpy as np

import vecmask
from tests.compat import plant


class Tariff:
    def __init__(self, rates):
        self.rates = np.array(rates)


class Priced(plant.Jobs):
    def __init__(self, tariff):
        self.tariff = tariff

    def step(self, job):
        obs, reward, *rest = super().step(job)
        return obs, reward * float(self.tariff.rates[job]), *rest


params = dict(n_envs=2, n_steps=24, batch_size=24, n_epochs=1, learning_rate=0.01, callback=plant.Interrupt())
vecmask.train(
    "ppo_mask",
    Priced,
    env_kwargs=dict(tariff=Tariff([1, 2, 3, 2, 1])),
    params=params | dict(policy_kwargs=dict(net_arch=[8])),
    n_timesteps={TOTAL},
    log_folder="runs",
    eval_freq=48,
    eval_episodes=4,
    vec_env="dummy",
    name="priced",
    resume=True,
    seed=1,
)
"""


def runs_in(folder):
    return sorted(record.parent for record in folder.glob("runs/*/*/run.json"))


def recorded_steps(name):
    """Observations and masks of the case's env, from random play."""
    from tests.compat import plant

    rng, steps = np.random.default_rng(0), []
    for _ in range(12):
        if name == "self_play":
            mask = (np.arange(9) == rng.integers(9)) | (rng.random(9) < 0.5)
            board = rng.integers(2, size=(3, 3, 2))
            obs = {"observation": board.tolist(), "action_mask": mask.astype(int).tolist()}
            steps.append({"obs": obs, "mask": mask.tolist(), "agent": "player_1"})
            continue
        env = plant.Pairs() if name == "dependent" else plant.Jobs()
        env.reset(seed=int(rng.integers(1000)))
        obs = env.step(rng.integers(3, size=env.action_space.shape or None))[0]
        steps.append({"obs": obs.tolist(), "mask": env.action_masks().tolist()})
    return steps


def _train(home, words, stop_at=None):
    variables = os.environ | ({"STOP_AT": str(stop_at)} if stop_at else {})
    program = ["train.py"] if words is None else ["-m", "vecmask", "train", *words.split()]
    subprocess.run([sys.executable, *program], cwd=home, env=variables, check=False)


def _make(name, status, home):
    home.mkdir(parents=True)
    stop_at = STOP_AT if status == "interrupted" else None
    if name == "script":
        (home / "train.py").write_text(SCRIPT)
        _train(home, None, stop_at)
    elif name == "study":
        (home / "tune.yml").write_text(STUDY_CONFIG)
        _train(home, f"{COMMANDS[name]} --n-trials 2")
        if stop_at:
            _train(home, f"{COMMANDS[name]} --n-trials 1", 48)
    else:
        if name == "extended":
            _train(home, COMMANDS[name].replace(f"-n {TOTAL}", "-n 48"))
        _train(home, COMMANDS[name], stop_at)


def make_all(folder):
    from tests.compat.cases import actions_of

    for name in (*COMMANDS, "script"):
        shutil.rmtree(folder / name, ignore_errors=True)
        expected = {"steps": recorded_steps(name)}
        for status in ("finished", "interrupted"):
            _make(name, status, folder / name / status)
            runs = runs_in(folder / name / status)
            expected[status] = [actions_of(run, expected["steps"]) for run in runs]
        (folder / name / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    make_all(Path(sys.argv[1]))
