"""Run an LSTM over a minibatch of sequences in one call.

sb3-contrib goes one time step at a time whenever a sequence holds an episode start. But its buffer cuts the
sequences at those starts, so a start can only be a first step, and zeroing that state beforehand is the same.
"""

import torch
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from torch import nn

States = tuple[torch.Tensor, torch.Tensor]


def process_sequence(
    features: torch.Tensor, states: States, starts: torch.Tensor, lstm: nn.LSTM
) -> tuple[torch.Tensor, States]:
    """Stands in for the policy's `_process_sequence`. The rows go sequence by sequence, each padded."""
    count = states[0].shape[1]
    starts = starts.reshape(count, -1)
    if starts[:, 1:].any():
        return RecurrentActorCriticPolicy._process_sequence(features, states, starts, lstm)  # type: ignore[return-value]
    next_non_terminal = (1 - starts[:, 0]).view(1, count, 1)
    hidden, cell = states[0] * next_non_terminal, states[1] * next_non_terminal
    is_plain = type(lstm) is nn.LSTM and lstm.num_layers == 1 and not (lstm.bidirectional or lstm.proj_size)
    if starts.shape[1] == 1 and is_plain:
        # For one step, nn.LSTM spends longer on rearranging its weights than on using them.
        hidden, cell = torch.lstm_cell(features, (hidden[0], cell[0]), *lstm.all_weights[0])
        return hidden, (hidden[None], cell[None])
    output, states = lstm(features.reshape(count, -1, lstm.input_size).transpose(0, 1), (hidden, cell))
    return output.transpose(0, 1).flatten(0, 1), states
