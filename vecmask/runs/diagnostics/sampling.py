"""Summarise what is in a model's buffer. It only reads, and draws from no generator but its own."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first
from stable_baselines3.common.utils import explained_variance

from vecmask import nested
from vecmask.masks.layout import MaskLayout, is_maskable
from vecmask.vec.normalize import normalizers_in

ENOUGH_ROWS = 256
"""Smaller rollouts, such as A2C's, are pooled up to this."""
_MOST_REPLAY_ROWS = 4096
_OBS_VALUES, _FEWEST_OBS = 2**15, 16


class Rows(NamedTuple):
    """Copies of valid transitions. `obs` and `rewards` are of only some of them."""

    size: int
    obs: nested.Obs
    rewards: np.ndarray
    masks: np.ndarray | None
    log_probs: np.ndarray | None = None
    values: np.ndarray | None = None
    targets: np.ndarray | None = None


def newest_rows(model: BaseAlgorithm, steps: int) -> Rows | None:
    """At a rollout's end: that rollout, or the replay buffer's last `steps`. ARS has neither."""
    rng = np.random.default_rng(model.num_timesteps)
    if (buffer := getattr(model, "rollout_buffer", None)) is not None:
        return _rollout_rows(buffer, rng)
    if (buffer := getattr(model, "replay_buffer", None)) is not None:
        rows = _replay_rows(buffer, steps, rng)
        normalizer = model.get_vec_normalize_env()
        return rows._replace(rewards=normalizer.normalize_reward(rows.rewards)) if normalizer else rows
    return None


def _rollout_rows(buffer: Any, rng: np.random.Generator) -> Rows:
    valid = getattr(buffer, "valid", np.ones(buffer.rewards.shape, bool))
    # A truncated episode's last reward has a value added to it. Episodes' returns cover what is left out.
    goes_on = valid[:-1] & (buffer.episode_starts[1:] == 0)
    masks = buffer.action_masks[valid] != 0 if hasattr(buffer, "action_masks") else None
    obs, rewards = _some_obs(buffer.observations, valid.nonzero(), rng), buffer.rewards[:-1][goes_on]
    arrays = (array[valid].astype(float) for array in (buffer.log_probs, buffer.values, buffer.returns))
    return Rows(int(valid.sum()), obs, rewards, masks, *arrays)


def _replay_rows(buffer: Any, steps: int, rng: np.random.Generator) -> Rows:
    count = min(math.ceil(min(steps, _MOST_REPLAY_ROWS) / buffer.n_envs), buffer.size())
    newest = (buffer.pos - 1 - np.arange(count)) % buffer.buffer_size
    valid = buffer.valid[newest] if hasattr(buffer, "valid") else np.ones((count, buffer.n_envs), bool)
    ages, envs = valid.nonzero()
    place, masks = (newest[ages], envs), None
    if hasattr(buffer, "next_action_masks"):
        masks = buffer.next_action_masks[place][buffer.dones[place] == 0]
    return Rows(len(envs), _some_obs(buffer.observations, place, rng), buffer.rewards[place], masks)


def _some_obs(stored: nested.Obs, place: tuple[np.ndarray, ...], rng: np.random.Generator) -> nested.Obs:
    """Fewer of larger ones. At random, since a stride may fall on the same step of every episode."""
    steps, envs = place
    size = sum(array[0, 0].size for _, array in nested.leaves(stored))
    some = rng.permutation(len(steps))[: min(max(_OBS_VALUES // size, _FEWEST_OBS), ENOUGH_ROWS)]
    return nested.map_leaves(lambda array: array[steps[some], envs[some]], stored)


def summarise(pooled: list[Rows], model: BaseAlgorithm, n_frames: int) -> dict[str, Any]:
    """The fields of a `Sample` that these rows give."""

    def joined(name: str) -> Any:
        parts = [getattr(rows, name) for rows in pooled]
        return None if parts[0] is None else nested.map_leaves(lambda *arrays: np.concatenate(arrays), *parts)

    found = _of_observations(joined("obs"), model, n_frames)
    if (rewards := joined("rewards")).size:
        found |= {"reward_low": float(rewards.min()), "reward_high": float(rewards.max())}
        found |= {"reward_mean": float(rewards.mean()), "reward_rms": _rms(rewards)}
    if (targets := joined("targets")) is not None:
        values = joined("values")
        found |= {
            "target_rms": _rms(targets),
            "target_std": float(targets.std()),
            "value_loss": _rms(targets - values) ** 2,
            "explained_variance": float(explained_variance(values, targets)),
            "entropy": -float(joined("log_probs").mean()),  # The actions are the policy's own draws.
        }
    return found | _of_masks(joined("masks"), model.action_space)


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.square(values, dtype=float).mean()))


def _of_masks(masks: np.ndarray | None, space: spaces.Space) -> dict[str, float]:
    if not is_maskable(space) or (masks is not None and not len(masks)):
        return {}
    layout = MaskLayout(space)
    if masks is None:
        return {"legal_entropy": float(np.log(layout.sizes).sum())}
    if layout.n_reals:  # Their entropy has no upper bound.
        return {"legal_share": np.count_nonzero(masks) / masks.size}
    firsts = [low for low, _ in layout.spans] if masks.shape[1] == layout.width else [0]  # Else a table.
    choices = np.add.reduceat(masks, firsts, axis=1, dtype=np.int32)
    return {
        "legal_entropy": float(np.log(np.maximum(choices, 1)).sum(1).mean()),
        "legal_share": np.count_nonzero(masks) / masks.size,
    }


def _of_observations(obs: nested.Obs, model: BaseAlgorithm, n_frames: int) -> dict[str, Any]:
    spread, total, sizes = 0.0, 0.0, []
    for name, values, is_scaled in _parts(obs, model, n_frames):
        spread = max(spread, float((values - values[0]).std(0).max()))
        total += float(values[0].sum())
        if not is_scaled:
            rms = np.sqrt(np.square(values).mean(0))
            index = [int(axis) for axis in np.unravel_index(rms.argmax(), rms.shape)]
            sizes.append((float(rms.max()), f"{name}{index or ''}"))
    largest, entry = max(sizes, default=(math.nan, ""))
    return {"obs_std": spread, "obs_sum": total, "obs_rms": largest, "obs_entry": entry}


def _parts(obs: nested.Obs, model: BaseAlgorithm, n_frames: int) -> Iterator[tuple[str, np.ndarray, bool]]:
    """Each array's name, its newest frame with zeros for padding, and whether anything scales it."""
    normalizers = [one for one in normalizers_in(model.env) if one.norm_obs]
    for path, array in nested.leaves(obs):
        space = nested.at(model.observation_space, path)
        is_image = is_image_space(space)
        if n_frames > 1 and isinstance(space, spaces.Box):  # A stack starts each episode with zeros.
            axis = 1 if is_image and is_image_space_channels_first(space) else -1
            array = np.array_split(array, min(n_frames, array.shape[axis]), axis)[-1]
        values = np.where(np.isfinite(array), array, 0).astype(float)
        is_normalized = any(not one.norm_obs_keys or path[0] in one.norm_obs_keys for one in normalizers)
        if is_normalized and hasattr(model, "rollout_buffer"):
            values = values.round(1)  # Running statistics make a constant drift a little.
        is_divided = is_image and model.policy.normalize_images
        is_scaled = (
            is_normalized
            or is_divided
            or getattr(model.policy, "scale_features", False)
            or not isinstance(space, spaces.Box)
        )
        if values.size:
            yield "observation" + "".join(f"[{key!r}]" for key in path), values, is_scaled


def of_episodes(model: BaseAlgorithm) -> dict[str, Any]:
    """The fields of a `Sample` that the last training episodes give."""
    if not (episodes := model.ep_info_buffer):
        return {}
    returns = np.array([episode["r"] for episode in episodes], float)
    # In a zero-sum game, only the agents' own returns vary.
    agents = [key for key in episodes[0] if key.startswith("r/")]
    every = [*returns, *(own for one in episodes for key in agents if (own := one.get(key)) is not None)]
    return {
        "episodes": len(returns),
        "return_mean": float(returns.mean()),
        "return_std": float(returns.std()),
        "return_low": float(min(every)),
        "return_high": float(max(every)),
    }


def of_update(logged: Mapping[str, Any], off_policy: bool) -> dict[str, float]:
    """The fields of a `Sample` that an update has logged, under any algorithm's name for them."""
    names = {"train/approx_kl": "approx_kl", "train/kl_divergence_loss": "approx_kl"}
    if off_policy:
        names = {"train/loss": "value_loss", "train/critic_loss": "value_loss"}
    return {name: float(logged[key]) for key, name in names.items() if key in logged}
