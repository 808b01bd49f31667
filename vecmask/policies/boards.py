"""`BoardPolicy`: one small net for all the cells of a board."""

from collections.abc import Sequence
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_flattened_obs_dim, preprocess_obs
from stable_baselines3.common.type_aliases import Schedule
from torch import Tensor, nn

from vecmask.boards import USUAL_ORDER, Board, board_for
from vecmask.errors import ConfigError, Problem
from vecmask.nested import Obs
from vecmask.policies.masking import ILLEGAL_LOGIT
from vecmask.policies.pooling import PoolingPolicy, joined
from vecmask.policies.traits import ActorCriticTraits


class BoardPolicy(PoolingPolicy):
    """Each cell looks at the square round it with the same weights, so a pattern is learnt only once.

    The mean and the maximum over the cells go into each cell's scores, and into the value. A column's logit
    is that of its best cell. It knows no rule of any game. A Dict's other parts are seen by every cell.

    :param net_arch: the widths of the layers that encode a cell
    :param activation_fn: a module's class
    :param window: the side of that square; by default 7, or less where a cell has many planes
    :param board_key: the part of a Dict that has the planes; by default, the one that fits the actions
    :param channels_first: the planes are `(C, H, W)` and not `(H, W, C)`; by default, whichever fits
    :param action_order: the actions' axes, the slowest first, such as "kind row column". A run finds it.
    :param extra_actions: how many actions, after those on the board, are about no cell; by default up to 3

    Example::

        from examples.queens import Queens
        model = vecmask.MaskablePPO(vecmask.BoardPolicy, Queens(), n_steps=64).learn(64)
        print(model.policy.board.describe())
    """

    @property
    def traits(self) -> "BoardTraits":
        return BoardTraits(self)

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        net_arch: Sequence[int] = (64, 32),
        activation_fn: type[nn.Module] = nn.ReLU,
        window: int | None = None,
        board_key: str | None = None,
        channels_first: bool | None = None,
        action_order: str = USUAL_ORDER,
        extra_actions: int | None = None,
        optimizer_class: type[torch.optim.Optimizer] = torch.optim.Adam,
        optimizer_kwargs: dict[str, Any] | None = None,
    ) -> None:
        if not net_arch or isinstance(net_arch, dict):
            what = f"BoardPolicy cannot take the net_arch {net_arch}: its actor and critic share layers."
            raise ConfigError(Problem("policy_kwargs", what, "Give a list of widths.", code="wrong-net-arch"))
        super().__init__(
            observation_space, action_space, net_arch, activation_fn, optimizer_class, optimizer_kwargs
        )
        self._arguments = {
            "net_arch": net_arch,
            "activation_fn": activation_fn,
            "window": window,
            "board_key": board_key,
            "channels_first": channels_first,
            "action_order": action_order,
            "extra_actions": extra_actions,
            "optimizer_class": optimizer_class,
            "optimizer_kwargs": optimizer_kwargs,
        }
        board = self.board = board_for(observation_space, action_space, self._arguments)
        for name in ("neighbours", "actions", "sources"):
            self.register_buffer(name, torch.tensor(getattr(board, name)), persistent=False)
        n_kinds = board.actions.shape[1]
        self._build_net(
            lr_schedule,
            n_inputs=board.window**2 * board.n_features + n_kinds,
            n_shared=1 + sum(map(get_flattened_obs_dim, board.context.values())),
            n_extra_actions=board.extra_actions,
            n_scores=n_kinds,
        )

    def logits_and_values(self, obs: Obs, action_masks: Any = None) -> tuple[Tensor, Tensor, Tensor]:
        """A cell's inputs are the features of those in its window, and which of its own actions are legal."""
        buffers = dict(self.named_buffers())
        cells = self.board.cells(obs, torch).float()
        n_actions = len(buffers["sources"]) + self.board.extra_actions
        if action_masks is None:
            action_masks = cells.new_ones(cells.shape[0], n_actions)
        legal = torch.as_tensor(action_masks, device=cells.device).bool().reshape(-1, n_actions)
        windows = nn.functional.pad(cells, (0, 0, 0, 1))[:, buffers["neighbours"]].flatten(2)
        shared = [torch.ones_like(cells[:, 0, :1])]
        for key, space in self.board.context.items():
            part: Any = preprocess_obs(obs[key], space, normalize_images=False)
            shared.append(part.reshape(cells.shape[0], -1))
        everywhere = torch.ones_like(cells[..., :1], dtype=torch.bool)
        inputs = joined([windows, legal[:, buffers["actions"]]])
        scores, extras, values = self._through_the_net(inputs, joined(shared), everywhere)
        on_the_board = scores.flatten(1)[:, buffers["sources"]].max(2).values
        return joined([on_the_board, *extras]).where(legal, ILLEGAL_LOGIT), legal, values


class BoardTraits(ActorCriticTraits):
    """The answers for a `BoardPolicy`, whose scores depend on the masks."""

    policy: BoardPolicy

    def legal_scores(self, obs: Obs, masks: Any) -> Tensor:
        logits, legal, _ = self.policy.logits_and_values(obs, masks)
        return logits.where(legal, -torch.inf)

    @property
    def structure(self) -> Board:
        return self.policy.board
