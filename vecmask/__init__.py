"""Reinforcement learning with action masks that work everywhere.

The public names load on first use, so that `import vecmask` costs a worker or `--help` no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from vecmask.errors import ConfigError, MaskError, VecmaskError, WorkerError

if TYPE_CHECKING:
    from vecmask.algos.continuous import DDPG, SAC, TD3, TQC
    from vecmask.algos.dqn.q_learning import DQN, MaskableDQN
    from vecmask.algos.ppo import PPO, MaskablePPO
    from vecmask.algos.recurrent_ppo import MaskableRecurrentPPO
    from vecmask.api.evaluation import evaluate
    from vecmask.api.launch import train, tune
    from vecmask.api.results import export, report
    from vecmask.policies.boards import BoardPolicy
    from vecmask.policies.sets import SetPolicy
    from vecmask.run.loading import load
    from vecmask.run.run import Run, list_runs
    from vecmask.vec.masker import VecActionMasker
    from vecmask.vec.multi_agent import MultiAgentVecEnv
    from vecmask.vec.vec_envs import EnvPoolVecEnv, MaskedDummyVecEnv, MaskedSubprocVecEnv

__version__ = "0.3.0.dev0"

__all__ = [
    "DDPG",
    "DQN",
    "PPO",
    "SAC",
    "TD3",
    "TQC",
    "BoardPolicy",
    "ConfigError",
    "EnvPoolVecEnv",
    "MaskError",
    "MaskableDQN",
    "MaskablePPO",
    "MaskableRecurrentPPO",
    "MaskedDummyVecEnv",
    "MaskedSubprocVecEnv",
    "MultiAgentVecEnv",
    "Run",
    "SetPolicy",
    "VecActionMasker",
    "VecmaskError",
    "WorkerError",
    "evaluate",
    "export",
    "list_runs",
    "load",
    "report",
    "train",
    "tune",
]

_HOMES = {
    "DDPG": "vecmask.algos.continuous",
    "SAC": "vecmask.algos.continuous",
    "TD3": "vecmask.algos.continuous",
    "TQC": "vecmask.algos.continuous",
    "DQN": "vecmask.algos.dqn.q_learning",
    "MaskableDQN": "vecmask.algos.dqn.q_learning",
    "MaskablePPO": "vecmask.algos.ppo",
    "PPO": "vecmask.algos.ppo",
    "MaskableRecurrentPPO": "vecmask.algos.recurrent_ppo",
    "evaluate": "vecmask.api.evaluation",
    "train": "vecmask.api.launch",
    "tune": "vecmask.api.launch",
    "export": "vecmask.api.results",
    "report": "vecmask.api.results",
    "BoardPolicy": "vecmask.policies.boards",
    "SetPolicy": "vecmask.policies.sets",
    "load": "vecmask.run.loading",
    "Run": "vecmask.run.run",
    "list_runs": "vecmask.run.run",
    "VecActionMasker": "vecmask.vec.masker",
    "MultiAgentVecEnv": "vecmask.vec.multi_agent",
    "EnvPoolVecEnv": "vecmask.vec.vec_envs",
    "MaskedDummyVecEnv": "vecmask.vec.vec_envs",
    "MaskedSubprocVecEnv": "vecmask.vec.vec_envs",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'vecmask' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
