"""Write an agent as an ONNX graph: its action, its probabilities and its values.

The action is the likeliest one, or a sample where the agent `mixes`.
The file is written only once it has given, in onnxruntime, what the agent gives.
"""

import copy
import logging
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from torch import Tensor, nn

from vecmask.algos import internals
from vecmask.algos.agent import Agent
from vecmask.envs.pipeline import CustomNormalize, Normalize, Pipeline, frame_shapes
from vecmask.errors import ConfigError, Problem, VecmaskError, one_line
from vecmask.masks.layout import MaskLayout
from vecmask.nested import Obs, map_leaves, parts
from vecmask.policies.traits import traits_of
from vecmask.run.files import replacing
from vecmask.vec.vec_wrappers import safe_key

CHECKED_ROWS = 256
_ROWS_IN_A_RUN = 64
_TOLERANCE = 1e-4
_SAMPLES = "action_is_sampled"

NO_ACTION = -1
"""The answer to a mask that allows nothing, since a graph cannot raise.

Where -1 is an action, the answer is one below the lowest.
"""

MOST_PROBABILITIES = 2**16
"""A graph has no table of more. onnxruntime works out every output, so it would slow the action down."""


def write_onnx(agent: Agent, where: str, path: Path) -> None:
    """Write the file, if it acts as the agent does. `where` names the agent in messages."""
    fix = "Use vecmask.load, which does."
    problems = [Problem(where, what, fix, code="cannot-export") for what in _unsupported_reasons(agent)]
    if problems:
        raise ConfigError(*problems)
    with _borrowed(agent.model.policy):
        data = _checked_onnx(agent, where)
    with replacing(path) as file:
        file.write(data)


def inputs_and_outputs(path: Path) -> list[str]:
    """Return a line about each input and output of a file."""
    session = _session(path)
    lines = [
        f"{side:<7} {end.name}  {end.type[7:-1]} ({', '.join(map(str, end.shape))})"
        for side, ends in (("input", session.get_inputs()), ("output", session.get_outputs()))
        for end in ends
    ]
    if _SAMPLES in session.get_modelmeta().custom_metadata_map:
        lines.append("The action is a sample, since this game calls for a mixed strategy.")
    return lines


def _unsupported_reasons(agent: Agent) -> Iterator[str]:
    if traits_of(agent.model.policy).is_recurrent:
        yield "its policy is recurrent, and the exported one keeps no LSTM state."
    if getattr(agent.model, "dependent_format", None) and not MaskLayout(agent.model.action_space).has_table:
        yield "its actions have too many combinations for a table, and a graph cannot ask an env."
    if agent.n_stack > 1:
        yield "it was trained with frame_stack, and the exported policy keeps no earlier frames."
    if agent.roster is not None and not agent.roster.treats_all_alike:
        yield "its agents differ, and the exported policy has no padding and no agent_identity."


@contextmanager
def _borrowed(policy: BasePolicy) -> Iterator[None]:
    """Put a policy on the CPU and in evaluation mode, and then back: its model may go on training."""
    device = policy.device
    modes = [(module, module.training) for module in policy.modules()]
    try:
        policy.cpu().eval()
        yield
    finally:
        policy.to(device)
        for module, mode in modes:
            module.training = mode


def _checked_onnx(agent: Agent, where: str) -> bytes:
    graph = Graph(agent).eval()
    if agent.mixes and not graph.samples:
        what = "was scored on samples of its actions, but only Discrete ones are sampled in ONNX"
        warnings.warn(f"{where} {what}. This file gives the likeliest.", stacklevel=1)
    inputs = _samples(agent, graph)
    try:
        data, session = _exported(graph, inputs, where)
    except Exception as error:
        what = f"its {type(graph.policy).__name__} cannot be exported: {_cause(error)}."
        fix = "Use layers that torch.onnx supports, or vecmask.load."
        raise ConfigError(Problem(where, what, fix, code="cannot-export")) from error
    batches = [slice(row, row + _ROWS_IN_A_RUN) for row in range(0, CHECKED_ROWS, _ROWS_IN_A_RUN)]
    for rows in (slice(1), *batches):
        batch = {name: values[rows] for name, values in inputs.items()}
        _compare(agent, graph, list(batch.values()), session.run(None, batch))
    return data


# The graph


class Graph(nn.Module):
    """An agent as one torch module. It takes a batch's raw parts, in the policy's order, and then any masks.

    :ivar layout: that of the env's actions, or None if they are a Box
    :ivar samples: its action is drawn by its probabilities
    :ivar leaves: by the policy's key, the arrays of an observation that is adapted
    :ivar extras: the names of its outputs after the action's, which are those of the methods that give them
    """

    policy: Any

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        model = agent.model
        self.policy = model.policy
        self.traits = traits_of(model.policy)
        self.spaces = parts(model.observation_space)
        self.takes_masks = agent.takes_masks
        self.extras: list[str] = []
        self.samples = agent.mixes and isinstance(model.action_space, spaces.Discrete)
        self._has_critic = getattr(model, "has_critic", True)
        self._env_observations = agent.adapter.arguments[0]
        self.leaves = {
            None if key is None else safe_key(key): leaf for key, leaf in agent.adapter.leaves.items()
        }
        self.pipeline = _traceable(agent.pipeline)
        self.layout: MaskLayout | None = None
        self.takes_tables = False
        if not isinstance(model.action_space, spaces.Box):
            self.layout = agent.adapter.layout or MaskLayout(model.action_space)
            is_on_a_grid = self.traits.row.keeps_tables and len(self.layout.sizes) > 1
            self.takes_tables = is_on_a_grid or bool(getattr(model, "dependent_format", None))

    def env_inputs(self, inputs: Sequence[Any]) -> tuple[Obs, Any]:
        """Return a batch of observations nested as the env has them, and its masks or None."""
        masks = inputs[-1] if self.takes_masks else None
        by_key = dict(zip(self.spaces, inputs, strict=False))
        if not self.leaves:
            return by_key.get(None, by_key), masks
        arrays = (by_key[key] for key in self.leaves)
        return map_leaves(lambda _: next(arrays), self._env_observations), masks

    def policy_inputs(self, inputs: Sequence[Tensor]) -> tuple[Obs, Any]:
        """Return a batch of observations as the policy takes them, and its masks or None."""
        obs, masks = self.env_inputs(inputs)
        return self.pipeline.observations(obs, asarray=_as_tensor)[0], masks

    def possible_extras(self, inputs: Sequence[Tensor]) -> list[str]:
        """Return the names of the outputs that this policy has beside its action."""
        names = ["probabilities"]
        if self._has_critic:
            names.append("values")
        if self.traits.row.obeys_dependent_masks:  # It has a probability for each combination.
            sizes = self.traits.layout.sizes
            if len(sizes) > 1 and math.prod(sizes) > MOST_PROBABILITIES:
                names.remove("probabilities")
        obs, masks = self.policy_inputs(inputs)
        return [name for name in names if getattr(self.traits, name)(obs, masks) is not None]

    def output_names(self) -> list[str]:
        if self.layout is None:
            return ["action", *self.extras]
        actions = ["_".join(map(str, ("action", *path))) for path, _, _ in self.layout.leaf_columns()]
        return [*actions, *self.extras]

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        obs, masks = self.policy_inputs(inputs)
        if self.layout is None:
            action = _within(self.policy.action_space, self.traits.scores(obs), self.policy.squash_output)
            return [action, *(getattr(self.traits, name)(obs, masks) for name in self.extras)]
        (picked, is_possible), extras = self.traits.greedy_with(obs, masks, self.extras)
        if self.samples:
            picked = _drawn_by(self.traits.probabilities(obs, masks))
        return [*self._env_actions(self.layout, picked, is_possible), *extras]

    @staticmethod
    def _env_actions(layout: MaskLayout, picked: Tensor, is_possible: Tensor) -> list[Tensor]:
        """Return the env's own action: one array, or one for each part of a Tuple or Dict."""
        starts = torch.tensor(layout.starts)
        chosen = picked[:, : len(starts)].long() + starts
        values = chosen.where(is_possible, starts.clamp(max=0) + NO_ACTION)
        arrays = []
        for _, leaf, columns in layout.leaf_columns():
            if isinstance(leaf, spaces.Box):
                arrays.append(_within(leaf, picked[:, columns].clamp(-1, 1), is_squashed=True))
            else:
                arrays.append(values[:, columns].reshape(-1, *leaf.shape or ()))
        return arrays


def _drawn_by(probabilities: Any) -> Tensor:
    """The first of several exponential clocks to ring is a sample by their rates."""
    waits = -torch.rand_like(probabilities).clamp(1e-20, 1 - 1e-7).log()
    return (probabilities / waits).argmax(1, keepdim=True)


def _traceable(pipeline: Pipeline) -> Pipeline:
    """A subclass of `VecNormalize` gets the stock formula. The check then tells whether it has another."""
    stages = list(pipeline.stages)
    for index, stage in enumerate(stages):
        if isinstance(stage, CustomNormalize):
            stages[index] = Normalize.of(stage.normalizer)
    return Pipeline(tuple(stages))


def _as_tensor(value: Any, dtype: Any = None) -> Tensor:
    """Do for torch what `np.asarray` does, with NumPy's dtypes."""
    tensor = value if isinstance(value, Tensor) else torch.tensor(value)
    if dtype is None:
        return tensor
    return tensor.to(getattr(torch, np.dtype(dtype).name))


def _within(box: spaces.Box, values: Tensor, is_squashed: bool) -> Tensor:
    low, high = (torch.tensor(bound, dtype=torch.float32) for bound in (box.low, box.high))
    values = values.reshape(-1, *box.shape)
    if not is_squashed:
        return values.clamp(low, high)
    values = low + (values + 1) / 2 * (high - low)
    if box.dtype.kind in "iu":
        return values.round()
    return values


# Tracing it


def _exported(graph: Graph, inputs: dict[str, np.ndarray], where: str) -> tuple[bytes, Any]:
    """Return the file and a session on it. A critic or a distribution that cannot be traced is left out."""
    examples = tuple(torch.tensor(values[:7]) for values in inputs.values())
    try:
        with torch.no_grad():
            graph.extras = graph.possible_extras(examples)
        data = _as_onnx(graph, examples, list(inputs))
        return data, _session(data)
    except Exception as error:
        cause = _cause(error)
    graph.extras = []
    data = _as_onnx(graph, examples, list(inputs))
    session = _session(data)
    what = f"{where}: the file has only the action, since probabilities and values cannot be exported"
    warnings.warn(f"{what}: {cause}.", RuntimeWarning, stacklevel=1)
    return data, session


def _as_onnx(graph: Graph, examples: tuple[Tensor, ...], input_names: list[str]) -> bytes:
    with _quiet_exporter():
        program: Any = torch.onnx.export(
            graph,
            examples,
            input_names=input_names,
            output_names=graph.output_names(),
            dynamic_shapes=(_open_axes(graph, examples),),
            dynamo=True,
            verbose=False,
        )
    if graph.samples:
        program.model.metadata_props[_SAMPLES] = "true"
    return program.model_proto.SerializeToString()


def _open_axes(graph: Graph, examples: tuple[Tensor, ...]) -> tuple[dict[int, Any], ...]:
    """Return the axes of each input that may have any length: the batch's, and any that count items."""
    batch = {0: torch.export.Dim("batch")}
    open_axes = graph.traits.open_axes()
    if open_axes is None:
        return tuple(dict(batch) for _ in examples)
    counts = [*open_axes.values(), examples[-1].ndim - 1]
    return tuple(batch | dict.fromkeys(range(1, count + 1), torch.export.Dim.AUTO) for count in counts)


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """Silence the exporter, and switch off the checks of distributions, which branch on their values."""
    logger = logging.getLogger("torch.onnx")
    level, validates = logger.level, internals.distributions_validate()
    logger.setLevel(logging.ERROR)
    torch.distributions.Distribution.set_default_validate_args(False)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
        torch.distributions.Distribution.set_default_validate_args(validates)


def _session(model: bytes | Path) -> Any:
    return onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])


def _cause(error: Exception) -> str:
    return one_line(error.__cause__ or error)[:300]


# Checking it


def _samples(agent: Agent, graph: Graph) -> dict[str, np.ndarray]:
    """Return observations like those of training, as far as its statistics tell, and random masks."""
    rng = np.random.default_rng(0)
    moments = Normalize.of(agent.normalizer).moments if agent.normalizer else {}
    inputs = {}
    for key, space in copy.deepcopy(graph.spaces).items():  # A live env draws from these too.
        shapes = frame_shapes(space, 1)
        shape = (CHECKED_ROWS, *next((shape for shape in shapes if shape in agent.raw_shapes), shapes[0]))
        space.seed(0)
        if key in moments:
            values = rng.normal(*moments[key], shape)
        elif isinstance(space, spaces.Box) and max(-float(space.low.min()), float(space.high.max())) > 1e4:
            values = rng.normal(0, 2, shape).clip(space.low, space.high)
        else:
            values = np.array([space.sample() for _ in range(CHECKED_ROWS)]).reshape(shape)
        leaf = graph.leaves.get(key)
        if leaf is not None and leaf.adapted is not leaf.own:
            values = values.reshape(-1, *leaf.own.shape or ()) + leaf.start
            space = leaf.own
        inputs[_input_name(key)] = values.astype(space.dtype)
    if graph.takes_masks and graph.layout is not None:
        inputs["action_mask"] = _random_masks(graph.layout, graph.takes_tables, rng)
    return inputs


def _input_name(key: str | None) -> str:
    """The env's own key is in the name, and not the one that torch needs."""
    if key is None:
        return "obs"
    if key.endswith("_") and safe_key(key[:-1]) == key:
        key = key[:-1]
    return f"obs_{key}"


def _random_masks(layout: MaskLayout, as_tables: bool, rng: np.random.Generator) -> np.ndarray:
    """Return masks that each allow some action."""
    if as_tables:
        size = math.prod(layout.sizes)
        tables = rng.integers(2, size=(CHECKED_ROWS, size), dtype=bool)
        np.put_along_axis(tables, rng.integers(size, size=(CHECKED_ROWS, 1)), True, 1)
        return tables.reshape(-1, *layout.sizes)
    flags = rng.random((CHECKED_ROWS, layout.width)) < 0.5
    lows, highs = np.transpose(layout.spans)
    np.put_along_axis(flags, rng.integers(lows, highs, (CHECKED_ROWS, len(lows))), True, 1)
    return flags


def _compare(agent: Agent, graph: Graph, inputs: list[np.ndarray], outputs: list[np.ndarray]) -> None:
    """Raise a VecmaskError unless the file's outputs for these inputs are the agent's."""
    obs, masks = graph.env_inputs(inputs)
    by_name = dict(zip(graph.output_names(), outputs, strict=True))
    name = type(graph.policy).__name__
    advice = "so nothing was written. Use vecmask.load."
    if not _acts_alike(graph, inputs, agent.predict(obs, masks, deterministic=True)[0], outputs):
        raise VecmaskError(f"the exported {name} does not act as the torch policy does, {advice}")
    for extra in graph.extras:
        expected = getattr(agent, extra)(obs, masks)
        if extra == "probabilities" and not graph.traits.samples:
            # All of it is on the action, which has been checked, and whose ties may have gone either way.
            assert graph.layout is not None
            is_chosen = np.arange(expected.shape[1]) == _choices_in(outputs, graph.layout)
            expected = is_chosen.astype(float)
        if not _are_close(expected, by_name[extra]):
            raise VecmaskError(f"the exported {name} gives other {extra} than the torch policy, {advice}")


def _acts_alike(graph: Graph, inputs: list[np.ndarray], actions: Any, outputs: list[np.ndarray]) -> bool:
    if graph.layout is None:
        return actions.shape == outputs[0].shape and np.allclose(actions, outputs[0], _TOLERANCE, _TOLERANCE)
    choices = _choices_in(outputs, graph.layout)
    if (choices < 0).any():
        return False
    if graph.samples:  # Its probabilities are checked by themselves.
        return not graph.takes_masks or bool(np.take_along_axis(inputs[-1], choices, 1).all())
    # Rounding may break a tie the other way, so compare what the two actions score.
    with torch.no_grad():
        obs, masks = graph.policy_inputs(list(map(torch.tensor, inputs)))
        expected = graph.traits.merits(obs, masks, torch.tensor(graph.layout.choices(actions)))
        merits = graph.traits.merits(obs, masks, torch.tensor(choices))
    return np.allclose(expected, merits, _TOLERANCE, _TOLERANCE)


def _choices_in(outputs: list[np.ndarray], layout: MaskLayout) -> np.ndarray:
    """Return a row of choices that count from 0, for each action among a file's outputs."""
    arrays = [
        output.reshape(len(output), -1)
        for output, (_, leaf, _) in zip(outputs, layout.leaf_columns(), strict=False)
        if not isinstance(leaf, spaces.Box)
    ]
    return np.hstack(arrays).astype(int) - layout.starts


def _are_close(expected: np.ndarray, actual: np.ndarray) -> bool:
    """A small value may be the difference of large ones, so the batch's largest sets the tolerance."""
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    return expected.shape == actual.shape and np.allclose(expected, actual, 0, 10 * _TOLERANCE * scale)
