"""Watch how a run learns: when to take a sample, when to speak, and how a model's buffer is summarised.

`symptoms.py` judges the samples. Sampling only reads, and draws from no generator but its own.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first
from stable_baselines3.common.utils import explained_variance

from vecmask import nested
from vecmask.config.plan import Plan
from vecmask.config.settings import RANDOM
from vecmask.errors import one_line
from vecmask.masks.layout import MaskLayout, is_maskable
from vecmask.play.comparison import Comparison
from vecmask.run.logs import Diagnosis, Sample, append_sample, read_samples, write_samples
from vecmask.run.writer import RunWriter
from vecmask.training.listener import ProgressListener
from vecmask.training.run_evaluator import FINAL_MODEL, RandomPlay, RunEvaluator
from vecmask.training.symptoms import CHECKS, Evidence, Match
from vecmask.vec.normalizers import normalizers_in

_SAMPLES_IN_A_RUN = 100
_SHORTEST_PERIOD = 500
_GROWTH_BETWEEN_CHECKS = 1.2
_NEARLY_ALL = 0.95
"""An evaluation after this share of the steps stands for the final model."""

_ENOUGH_ROWS = 256
"""Smaller rollouts, such as A2C's, are pooled up to this."""
_MOST_REPLAY_ROWS = 4096
_MOST_OBS_VALUES = 2**15
_FEWEST_OBS = 16


class Diagnostics:
    """Samples a run about a hundred times, and says each diagnosis once. It never fails the run."""

    def __init__(
        self,
        plan: Plan,
        model: BaseAlgorithm,
        writer: RunWriter,
        listener: ProgressListener,
        evaluator: RunEvaluator | None,
    ) -> None:
        self._config = plan.config
        self._model = model
        self._writer = writer
        self._listener = listener
        self._evaluator = evaluator
        self._is_off = False

        steps = writer.record["num_timesteps"]
        self._samples: list[Sample] = []
        self._pooled: list[Rows] = []
        self._before_update: dict[str, Any] | None = None  # The fields of a sample that awaits its update.
        self._last_sample = steps
        self._next_sample: float = steps

        self._diagnoses: dict[str, Diagnosis] = {}
        self._next_check = 0.0
        self._random = RandomPlay(evaluator) if evaluator else None
        self._matches: list[Match] = []
        self._n_matched = 0

        with self._harmless():
            for stored in writer.record.setdefault("diagnoses", []):
                self._diagnoses[stored["check"]] = Diagnosis(**stored)
            path = writer.folder.diagnostics
            if path.exists():
                # The steps after the checkpoint are about to be taken again.
                self._samples = [sample for sample in read_samples(path) if sample.steps <= steps]
                write_samples(path, self._samples)

    def rollout_ended(self, metrics: Callable[[], dict[str, float]]) -> None:
        """Begin a sample, if one is due. Off-policy this is called at nearly every step."""
        model = self._model
        steps = model.num_timesteps
        if steps < self._next_sample:
            return
        with self._harmless():
            fields: dict[str, Any] = {}
            rows = newest_rows(model, steps - self._last_sample)
            if rows is not None:
                self._last_sample = steps
                if rows.size:
                    self._pooled.append(rows)
                if sum(part.size for part in self._pooled) < _ENOUGH_ROWS:
                    if rows.targets is None:  # A replay buffer keeps its rows until there are enough.
                        self._next_sample += _ENOUGH_ROWS
                    return
                fields = summarise(self._pooled, model, self._config.params.frame_stack or 1)
            self._pooled = []
            self._before_update = fields | _episode_fields(model) | {"steps": steps, "metrics": metrics()}
            # More often at first, since a run with a time limit may never get near its total.
            period = min(self._config.n_timesteps / _SAMPLES_IN_A_RUN, steps / 10)
            self._next_sample = steps + max(period, _SHORTEST_PERIOD)

    def updated(self, is_last: bool = False) -> None:
        """Complete the sample of the rollout that has now been learnt from."""
        fields = self._before_update
        if fields is None:
            return
        self._before_update = None
        with self._harmless():
            logged = self._model.logger.name_to_value.copy()
            fields |= _update_fields(logged, self._config.algorithm.off_policy)
            sample = Sample(**fields, seconds=round(self._writer.seconds, 3))
            self._samples.append(sample)
            append_sample(self._writer.folder.diagnostics, sample)
            if sample.steps >= self._next_check and not is_last:
                self._speak()

    def evaluated(self) -> None:
        """Set the evaluations so far against random play, once the run is long enough for that."""
        if self._is_off:
            return
        evidence = self._evidence()
        if evidence.progress < 1 and evidence.can_meet_random_play:
            with self._harmless():
                self._match_evaluations()
                self._speak()

    def conclude(
        self, is_finished: bool, held_out: Comparison | None = None, test: Comparison | None = None
    ) -> tuple[Diagnosis, ...]:
        """Return the diagnoses that hold at the end. Only a finished run is played again, or cleared."""
        self.updated(is_last=True)
        if not self._is_off:
            with self._harmless():
                if is_finished:
                    if self._evidence(is_finished).can_meet_random_play:
                        self._match_final_model(held_out)
                    for name, diagnosis in self._diagnoses.items():
                        self._diagnoses[name] = replace(diagnosis, holds=False)
                final_scores = [scores for scores in (held_out, test) if scores is not None]
                self._check(replace(self._evidence(is_finished), final_scores=final_scores))
        in_order = [self._diagnoses.get(check.__name__) for check in CHECKS]
        return tuple(diagnosis for diagnosis in in_order if diagnosis and diagnosis.holds)

    @contextmanager
    def _harmless(self) -> Iterator[None]:
        """Turn the checks off on an error in this block, and let the run go on."""
        try:
            with np.errstate(all="ignore"):
                yield
        except Exception as error:
            self._is_off = True
            self._next_sample = math.inf
            note = f"The checks on learning have stopped, and the run goes on: {one_line(error)}"
            self._listener.note(note)

    def _evidence(self, is_finished: bool = False) -> Evidence:
        params = self._config.params
        steps = self._model.num_timesteps
        progress = max(steps / self._config.n_timesteps, self._writer.seconds / params.time_limit)
        if is_finished:
            progress = 1.0
        return Evidence(
            self._samples,
            steps - params.learning_starts,
            min(progress, 1.0),
            self._matches,
            normalizes_rewards=any(normalizer.norm_reward for normalizer in normalizers_in(self._model.env)),
            starts_trained=bool(self._writer.record.get("started_from") or params.imitate),
            padded=params.allow_nonfinite_obs,
            config=self._config,
        )

    def _check(self, evidence: Evidence) -> list[Diagnosis]:
        """Record the diagnoses that hold, and return those that are new."""
        new = []
        for check in CHECKS:
            finding = check(evidence)
            if finding is None:
                continue
            diagnosis = Diagnosis(check.__name__, finding.what, finding.fix, self._model.num_timesteps)
            earlier = self._diagnoses.get(diagnosis.check)
            if earlier is None:
                new.append(diagnosis)
            else:
                diagnosis = replace(diagnosis, steps=earlier.steps)
            self._diagnoses[diagnosis.check] = diagnosis
        self._writer.record["diagnoses"] = [asdict(diagnosis) for diagnosis in self._diagnoses.values()]
        return new

    def _speak(self) -> None:
        steps = self._model.num_timesteps
        self._next_check = min(steps * _GROWTH_BETWEEN_CHECKS, steps + self._config.n_timesteps / 20)
        new = self._check(self._evidence())
        if new:
            self._writer.update()  # First, so that a run that is killed now does not say it again.
        for diagnosis in new:
            self._listener.diagnosed(diagnosis)

    @contextmanager
    def _playing(self) -> Iterator[None]:
        """Give up on random play on an error in this block."""
        try:
            yield
        except Exception as error:
            self._random = None
            self._matches = []
            headline = str(error).partition("\n")[0]
            self._listener.note(f"The agent is not compared with random play, which failed: {headline}")
            # The env may have taken its workers with it. The evaluator makes new ones when it next plays.
            if self._evaluator is not None:
                with suppress(Exception):
                    self._evaluator.close()

    def _add_match(self, match: Match | None) -> None:
        if match is not None:
            self._matches.append(match)

    def _match_evaluations(self) -> None:
        with self._playing():
            if self._random is None or not self._random.prepare(self._model.num_timesteps):
                return
            evaluations = self._writer.history.measures(after=self._writer.changed_at)
            for measures in evaluations[self._n_matched :]:
                self._add_match(self._random.match(measures))
            self._n_matched = len(evaluations)

    def _match_final_model(self, held_out: Comparison | None) -> None:
        self._match_evaluations()
        steps = self._model.num_timesteps
        if self._random is None or not self._random.prepare(steps):
            return
        last_evaluated = self._writer.history.evaluations.get("timesteps", [0])[-1]
        with self._playing():
            if held_out is not None and RANDOM in held_out.players:
                players = held_out.players
                self._add_match(self._random.match(players[FINAL_MODEL].measures, players[RANDOM].measures))
            elif last_evaluated < _NEARLY_ALL * steps:
                measures = self._random.play_model(self._model)
                if measures:
                    self._add_match(self._random.match(measures))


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
    """Return the rollout that has just ended, or the replay buffer's last `steps`. ARS has neither."""
    rng = np.random.default_rng(model.num_timesteps)
    rollout_buffer = getattr(model, "rollout_buffer", None)
    if rollout_buffer is not None:
        return _rollout_rows(rollout_buffer, rng)
    replay_buffer = getattr(model, "replay_buffer", None)
    if replay_buffer is None:
        return None
    rows = _replay_rows(replay_buffer, steps, rng)
    normalizer = model.get_vec_normalize_env()
    if normalizer is not None:
        rows = rows._replace(rewards=normalizer.normalize_reward(rows.rewards))
    return rows


def _rollout_rows(buffer: Any, rng: np.random.Generator) -> Rows:
    valid = getattr(buffer, "valid", np.ones(buffer.rewards.shape, bool))
    # A truncated episode's last reward has a value added to it. Episodes' returns cover what is left out.
    goes_on = valid[:-1] & (buffer.episode_starts[1:] == 0)
    masks = None
    if hasattr(buffer, "action_masks"):
        masks = buffer.action_masks[valid] != 0
    return Rows(
        size=int(valid.sum()),
        obs=_some_obs(buffer.observations, valid.nonzero(), rng),
        rewards=buffer.rewards[:-1][goes_on],
        masks=masks,
        log_probs=buffer.log_probs[valid].astype(float),
        values=buffer.values[valid].astype(float),
        targets=buffer.returns[valid].astype(float),
    )


def _replay_rows(buffer: Any, steps: int, rng: np.random.Generator) -> Rows:
    count = min(math.ceil(min(steps, _MOST_REPLAY_ROWS) / buffer.n_envs), buffer.size())
    newest = (buffer.pos - 1 - np.arange(count)) % buffer.buffer_size
    valid = np.ones((count, buffer.n_envs), bool)
    if hasattr(buffer, "valid"):
        valid = buffer.valid[newest]
    ages, envs = valid.nonzero()
    place = newest[ages], envs
    masks = None
    if hasattr(buffer, "next_action_masks"):
        masks = buffer.next_action_masks[place][buffer.dones[place] == 0]
    return Rows(len(envs), _some_obs(buffer.observations, place, rng), buffer.rewards[place], masks)


def _some_obs(stored: nested.Obs, place: tuple[np.ndarray, ...], rng: np.random.Generator) -> nested.Obs:
    """Pick observations, fewer of larger ones. At random: a stride may fall on one step of every episode."""
    steps, envs = place
    size = sum(array[0, 0].size for _, array in nested.leaves(stored))
    count = min(max(_MOST_OBS_VALUES // size, _FEWEST_OBS), _ENOUGH_ROWS)
    picked = rng.permutation(len(steps))[:count]
    return nested.map_leaves(lambda array: array[steps[picked], envs[picked]], stored)


def summarise(pooled: list[Rows], model: BaseAlgorithm, n_frames: int) -> dict[str, Any]:
    """Return the fields of a `Sample` that these rows give."""

    def joined(name: str) -> Any:
        parts = [getattr(rows, name) for rows in pooled]
        if parts[0] is None:
            return None
        return nested.map_leaves(lambda *arrays: np.concatenate(arrays), *parts)

    fields = _observation_fields(joined("obs"), model, n_frames)
    rewards = joined("rewards")
    if rewards.size:
        fields["reward_low"] = float(rewards.min())
        fields["reward_high"] = float(rewards.max())
        fields["reward_mean"] = float(rewards.mean())
        fields["reward_rms"] = _rms(rewards)
    targets = joined("targets")
    if targets is not None:
        fields["entropy"] = -float(joined("log_probs").mean())  # The actions are the policy's own draws.
    if targets is not None and getattr(model, "has_critic", True):
        values = joined("values")
        fields["target_rms"] = _rms(targets)
        fields["target_std"] = float(targets.std())
        fields["value_loss"] = _rms(targets - values) ** 2
        fields["explained_variance"] = float(explained_variance(values, targets))
    return fields | _mask_fields(joined("masks"), model.action_space)


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.square(values, dtype=float).mean()))


def _mask_fields(masks: np.ndarray | None, space: spaces.Space) -> dict[str, float]:
    if not is_maskable(space):
        return {}
    layout = MaskLayout(space)
    if masks is None:
        return {"legal_entropy": float(np.log(layout.sizes).sum())}
    if len(masks) == 0:
        return {}
    fields = {"legal_share": int(np.count_nonzero(masks)) / masks.size}
    if layout.n_reals:  # Their entropy has no upper bound.
        return fields
    firsts = [0]  # A table of all the combinations is one choice.
    if masks.shape[1] == layout.width:
        firsts = [low for low, _ in layout.spans]
    choices = np.add.reduceat(masks, firsts, axis=1, dtype=np.int32)
    fields["legal_entropy"] = float(np.log(np.maximum(choices, 1)).sum(1).mean())
    return fields


def _observation_fields(obs: nested.Obs, model: BaseAlgorithm, n_frames: int) -> dict[str, Any]:
    spread = 0.0
    total = 0.0
    sizes = []  # The largest RMS of each array that nothing scales, and the name of its entry.
    for name, values, is_scaled in _arrays_of(obs, model, n_frames):
        spread = max(spread, float((values - values[0]).std(0).max()))
        total += float(values[0].sum())
        if not is_scaled:
            rms = np.sqrt(np.square(values).mean(0))
            index = [int(axis) for axis in np.unravel_index(rms.argmax(), rms.shape)]
            sizes.append((float(rms.max()), f"{name}{index or ''}"))
    largest, entry = max(sizes, default=(math.nan, ""))
    return {"obs_std": spread, "obs_sum": total, "obs_rms": largest, "obs_entry": entry}


def _arrays_of(
    obs: nested.Obs, model: BaseAlgorithm, n_frames: int
) -> Iterator[tuple[str, np.ndarray, bool]]:
    """Yield each array's name, its newest frame with zeros for padding, and whether anything scales it."""
    normalizers = [normalizer for normalizer in normalizers_in(model.env) if normalizer.norm_obs]
    for path, array in nested.leaves(obs):
        space = nested.at(model.observation_space, path)
        is_image = is_image_space(space)
        if n_frames > 1 and isinstance(space, spaces.Box):  # A stack starts each episode with zeros.
            axis = -1
            if is_image and is_image_space_channels_first(space):
                axis = 1
            array = np.array_split(array, min(n_frames, array.shape[axis]), axis)[-1]
        values = np.where(np.isfinite(array), array, 0).astype(float)
        is_normalized = any(
            not normalizer.norm_obs_keys or path[0] in normalizer.norm_obs_keys for normalizer in normalizers
        )
        if is_normalized and hasattr(model, "rollout_buffer"):
            values = values.round(1)  # Running statistics make a constant drift a little.
        is_scaled = (
            is_normalized
            or (is_image and model.policy.normalize_images)
            or getattr(model.policy, "scale_features", False)
            or not isinstance(space, spaces.Box)
        )
        if values.size:
            yield "observation" + "".join(f"[{key!r}]" for key in path), values, is_scaled


def _episode_fields(model: BaseAlgorithm) -> dict[str, Any]:
    """Return the fields of a `Sample` that the last training episodes give."""
    episodes = model.ep_info_buffer
    if not episodes:
        return {}
    returns = np.array([episode["r"] for episode in episodes], float)
    # In a zero-sum game, only the agents' own returns vary.
    with_agents = list(returns)
    for key in episodes[0]:
        if key.startswith("r/"):
            with_agents += [episode[key] for episode in episodes if episode.get(key) is not None]
    return {
        "episodes": len(returns),
        "return_mean": float(returns.mean()),
        "return_std": float(returns.std()),
        "return_low": float(min(with_agents)),
        "return_high": float(max(with_agents)),
    }


def _update_fields(logged: Mapping[str, Any], off_policy: bool) -> dict[str, float]:
    """Return the fields of a `Sample` that an update has logged, under any algorithm's name for them."""
    if off_policy:
        names = {"train/loss": "value_loss", "train/critic_loss": "value_loss"}
    else:
        names = {"train/approx_kl": "approx_kl", "train/kl_divergence_loss": "approx_kl"}
        names["train/tied_groups"] = "tied_groups"
    return {name: float(logged[key]) for key, name in names.items() if key in logged}
