"""The runs and studies that are kept from a release. Every path is relative to a fixture's own folder."""

import pickle
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

import vecmask

FIXTURES = Path(__file__).with_name("format_1")
TOTAL, EVAL_FREQ, STOP_AT = 192, 48, 96
_PPO = "n_steps:24 batch_size:24 n_epochs:1 learning_rate:0.01"
_NET = "policy_kwargs:dict(net_arch=[8])"


class Case(NamedTuple):
    """`which` names the run, for train and enjoy alike, and `how` is the rest of its training command."""

    which: str
    how: str

    @property
    def training(self):
        return (
            f"{self.which} {self.how} -n {TOTAL} --eval-freq {EVAL_FREQ} --eval-episodes 2 --seed 1 "
            "--vec-env dummy --resume -f runs"
        )

    @property
    def playing(self):
        return f"{self.which} -f runs --no-render --n-episodes 12 --seed 5 --json"


CASES = {
    "normalize": Case(
        "--algo ppo_mask --env tests.toys:Doors",
        f"-params n_envs:2 normalize:True frame_stack:2 {_PPO} {_NET}",
    ),
    "lstm": Case(
        "--algo ppo_lstm_mask --env tests.toys:Doors",
        f"-params n_envs:2 {_PPO} policy_kwargs:dict(net_arch=[8],lstm_hidden_size=4)",
    ),
    "dqn": Case(
        "--algo dqn_mask --env tests.toys:Doors",
        f"--save-replay-buffer -params n_envs:1 buffer_size:200 learning_starts:16 batch_size:8 {_NET}",
    ),
    "dqn_dict": Case(
        "--algo dqn_mask --env tests.toys:Doors",
        "--env-kwargs publish:obs name:action_mask --save-replay-buffer "
        f"-params n_envs:1 buffer_size:200 learning_starts:16 batch_size:8 {_NET}",
    ),
    "self_play": Case(
        "--algo ppo_mask --env classic/tictactoe-v3", f"-params n_envs:2 opponent:self {_PPO} {_NET}"
    ),
    # Its two agents have unequal observations and unequal actions.
    "parallel": Case(
        "--algo ppo_mask --env mpe/simple_speaker_listener-v4 --gym-packages mpe2",
        f"--env-kwargs max_cycles:6 -params n_envs:1 agent_identity:True {_PPO} {_NET}",
    ),
    "python_config": Case("--algo ppo_mask --env tests.toys:Doors", "-conf config.py"),
}

PYTHON_CONFIG = """\
import gymnasium as gym

from vecmask.config.references import Ref


class Halved(gym.ObservationWrapper):
    def observation(self, obs):
        return obs / 2


hyperparams = {
    "default": dict(
        n_envs=2,
        n_steps=24,
        batch_size=24,
        n_epochs=1,
        learning_rate=lambda left: left / 100,
        clip_range="lin_0.2",
        env_wrapper=[
            Halved,
            Ref("gymnasium.wrappers.FlattenObservation"),
            {"gymnasium.wrappers.TimeLimit": {"max_episode_steps": 4}},
        ],
        policy_kwargs=dict(net_arch=[8], activation_fn=Ref("torch.nn.ReLU")),
    )
}
"""

STUDY = "--algo ppo_mask --env tests.toys:Dial -conf tune.yml -f runs --eval-episodes 1 --study-name dial"
TUNE = "-optimize --sampler random --pruner none --seed 1 --no-optim-plots --vec-env dummy"
STUDY_CONFIG = """\
tests.toys:Dial:
  n_timesteps: 64
  n_steps: 32
  batch_size: 32
  n_epochs: 1
  policy_kwargs: {net_arch: [8]}
  search:
    env_kwargs.level: {low: 1.0, high: 9.0}
    activation_fn: [nn.ReLU, nn.ELU]
    others: keep
"""


def run_in(folder):
    (record,) = folder.glob("runs/*/*/run.json")
    return record.parent


def member(model, name):
    """One of the members that vecmask adds to SB3's zip."""
    with zipfile.ZipFile(model) as archive:
        return pickle.loads(archive.read(f"vecmask/{name}.pkl"))


def actions_of(path, steps):
    """What a saved agent does at each of the recorded steps, which it takes for one long episode."""
    agent, state, actions = vecmask.load(path), None, []
    for step in steps:
        obs, mask = step["obs"], step["mask"]
        obs = {key: np.array(part) for key, part in obs.items()} if isinstance(obs, dict) else np.array(obs)
        action, state = agent.predict(obs, mask and np.array(mask, bool), state, agent=step.get("agent"))
        actions.append(np.asarray(action).tolist())
    return actions
