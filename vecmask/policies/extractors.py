"""How a recurrent policy extracts its features: extractors that an LSTM can follow, and a quick LSTM pass.

Model files name the two extractors by this module's path.
"""

import inspect
from functools import cache
from typing import Any

import torch
from gymnasium import spaces
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from torch import Tensor, nn

from vecmask.nested import parts

# SB3's extractors count a MultiDiscrete's features in a NumPy integer, and `nn.LSTM` takes only an `int`.


class IntFlattenExtractor(FlattenExtractor):
    @property
    def features_dim(self) -> int:
        return int(super().features_dim)


class IntCombinedExtractor(CombinedExtractor):
    @property
    def features_dim(self) -> int:
        return int(super().features_dim)


_TWINS = {FlattenExtractor: IntFlattenExtractor, CombinedExtractor: IntCombinedExtractor}


def kwargs_for_lstm(policy: type[BasePolicy], space: spaces.Space, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return `policy_kwargs`, changed only where stock would fail, so that others load without vecmask."""
    key = "features_extractor_class"
    default: Any = getattr(inspect.signature(policy).parameters.get(key), "default", None)
    twin = _TWINS.get(kwargs.get(key, default))
    needs_it = any(isinstance(part, spaces.MultiDiscrete) for part in parts(space).values())
    if twin and needs_it:
        return kwargs | {key: twin}
    return kwargs


_stepwise = RecurrentActorCriticPolicy._process_sequence


@cache
def with_fast_lstm(base: type[BasePolicy]) -> type[BasePolicy]:
    """Return a subclass that runs its LSTM over a minibatch's sequences in one call, and pickles as `base`.

    sb3-contrib goes one time step at a time whenever a sequence holds an episode start. But its buffer cuts
    the sequences at those starts, so a start can only be a first step, and zeroing that state beforehand is
    the same. A policy with a way of its own is left alone.
    """
    if getattr(base, "_process_sequence", None) is not _stepwise:
        return base
    members = {
        "_process_sequence": staticmethod(_process_sequence),
        "__reduce__": lambda policy: (object.__new__, (base,), policy.__getstate__()),
    }
    return type(base.__name__, (base,), members)


def _process_sequence(
    features: Tensor, states: tuple[Tensor, Tensor], starts: Tensor, lstm: nn.LSTM
) -> tuple[Tensor, object]:
    """Return the LSTM's output and last states. The rows go sequence by sequence, each padded."""
    count = states[0].shape[1]
    starts = starts.reshape(count, -1)
    if starts[:, 1:].any():
        return _stepwise(features, states, starts, lstm)
    next_non_terminal = (1 - starts[:, 0]).view(1, count, 1)
    hidden, cell = states[0] * next_non_terminal, states[1] * next_non_terminal
    is_plain = type(lstm) is nn.LSTM and lstm.num_layers == 1 and not (lstm.bidirectional or lstm.proj_size)
    if starts.shape[1] == 1 and is_plain:
        # For one step, nn.LSTM spends longer on rearranging its weights than on using them.
        hidden, cell = torch.lstm_cell(features, (hidden[0], cell[0]), *lstm.all_weights[0])
        return hidden, (hidden[None], cell[None])
    output, states = lstm(features.reshape(count, -1, lstm.input_size).transpose(0, 1), (hidden, cell))
    return output.transpose(0, 1).flatten(0, 1), states
