"""Write a model's deterministic policy as ONNX, and check the file against the policy."""

import copy
import logging
import math
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy

from vecmask.algos import internals
from vecmask.algos.agent import Agent
from vecmask.errors import ConfigError, Problem, VecmaskError, one_line
from vecmask.masks.layout import MaskLayout
from vecmask.nested import map_leaves
from vecmask.results.greedy import GreedyPolicy
from vecmask.runs.bare_models import agent_of
from vecmask.runs.files import replacing
from vecmask.runs.loading import load
from vecmask.vec.keys import safe_key

CHECKED_ROWS = 256
_TOLERANCE = 1e-4


def export(
    model: object, path: Path, algo: str | None = None, vec_normalize: str | os.PathLike[str] | None = None
) -> None:
    """Write the file, if it acts as the agent does. The arguments are those of `vecmask.export`."""
    with torch.random.fork_rng(devices=[]):  # Loading a model draws weights before it reads its own.
        agent, where = _agent_for(model, algo, vec_normalize)
        if problems := [Problem(where, *reason) for reason in _unsupported_reasons(agent)]:
            raise ConfigError(*problems)
        with _borrowed(agent.model.policy):
            data = _checked_onnx(agent, where)
    with replacing(path) as file:
        file.write(data)


def inputs_and_outputs(path: Path) -> list[str]:
    """A line about each."""
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return [
        f"{side:<7} {end.name}  {end.type[7:-1]} ({', '.join(map(str, end.shape))})"
        for side, ends in (("input", session.get_inputs()), ("output", session.get_outputs()))
        for end in ends
    ]


def _agent_for(
    model: object, algo: str | None, vec_normalize: str | os.PathLike[str] | None
) -> tuple[Agent, str]:
    """With its name in messages."""
    if isinstance(model, str | os.PathLike):
        return load(model, algo=algo, vec_normalize=vec_normalize), os.fspath(model)
    if not isinstance(model, Agent | BaseAlgorithm):
        what = f"is a {type(model).__name__}, not a model."
        fix = "Give a model, its file, a run, or what vecmask.load returns."
        raise ConfigError(Problem("model", what, fix))
    if algo is not None or vec_normalize is not None:
        what = "is in memory, and algo and vec_normalize are for a file."
        raise ConfigError(Problem("model", what, "Leave them out."))
    agent = model if isinstance(model, Agent) else agent_of(model)
    return agent, type(agent.model).__name__


@contextmanager
def _borrowed(policy: BasePolicy) -> Iterator[None]:
    """On the CPU and in evaluation mode, and then as it was: its model may go on training."""
    device, modes = policy.device, [(module, module.training) for module in policy.modules()]
    try:
        policy.cpu().eval()
        yield
    finally:
        policy.to(device)
        for module, mode in modes:
            module.training = mode


def _checked_onnx(agent: Agent, where: str) -> bytes:
    greedy = GreedyPolicy(agent).eval()
    inputs = _samples(agent, greedy)
    try:
        data = _as_onnx(greedy, inputs)
        session = onnxruntime.InferenceSession(data, providers=["CPUExecutionProvider"])
    except Exception as error:
        cause = one_line(error.__cause__ or error)[:300]
        what = f"its {type(greedy.policy).__name__} cannot be exported: {cause}."
        fix = "Use layers that torch.onnx supports, or vecmask.load."
        raise ConfigError(Problem(where, what, fix)) from error
    for count in (1, CHECKED_ROWS):
        batch = {name: values[:count] for name, values in inputs.items()}
        _compare(agent, greedy, list(batch.values()), session.run(None, batch))
    return data


def _unsupported_reasons(agent: Agent) -> Iterator[tuple[str, str]]:
    instead = "Use vecmask.load, which does."
    if hasattr(agent.model.policy, "lstm_actor"):
        yield "its policy is recurrent, and the exported one keeps no LSTM state.", instead
    if getattr(agent.model, "dependent_format", None) and not MaskLayout(agent.model.action_space).has_table:
        yield "its actions have too many combinations for a table, and a graph cannot ask an env.", instead
    if agent.n_stack > 1:
        yield "it was trained with frame_stack, and the exported policy keeps no earlier frames.", instead
    if agent.roster is not None and not agent.roster.treats_all_alike:
        yield "its agents differ, and the exported policy has no padding and no agent_identity.", instead


def _input_name(key: str | None) -> str:
    if key is None:
        return "obs"
    return f"obs_{key[:-1] if key.endswith('_') and safe_key(key[:-1]) == key else key}"


def _samples(agent: Agent, greedy: GreedyPolicy) -> dict[str, np.ndarray]:
    """Observations like those of training, as far as `obs_rms` tells, and random masks."""
    rng, inputs = np.random.default_rng(0), {}
    for key, space in copy.deepcopy(agent.parts).items():  # A live env draws from these too.
        shapes = [shape for shape, _ in agent.frame_shapes(key)]
        shape = (CHECKED_ROWS, *next((shape for shape in shapes if shape in agent.raw_shapes), shapes[0]))
        space.seed(0)
        if obs_rms := agent.obs_rms(key):
            values = rng.normal(obs_rms.mean, np.sqrt(obs_rms.var), shape)
        elif isinstance(space, spaces.Box) and max(-float(space.low.min()), float(space.high.max())) > 1e4:
            values = rng.normal(0, 2, shape).clip(space.low, space.high)
        else:
            values = np.array([space.sample() for _ in range(CHECKED_ROWS)]).reshape(shape)
        if (leaf := greedy.leaves.get(key)) and leaf.adapted is not leaf.own:
            values, space = values.reshape(-1, *leaf.own.shape or ()) + leaf.start, leaf.own
        inputs[_input_name(key)] = values.astype(space.dtype)
    if greedy.takes_tables and greedy.layout is not None:
        size = math.prod(greedy.layout.sizes)
        tables = rng.integers(2, size=(CHECKED_ROWS, size), dtype=bool)
        np.put_along_axis(tables, rng.integers(size, size=(CHECKED_ROWS, 1)), True, 1)
        inputs["action_mask"] = tables.reshape(-1, *greedy.layout.sizes)
    elif agent.takes_masks and greedy.layout is not None:
        masks = inputs["action_mask"] = rng.random((CHECKED_ROWS, greedy.layout.width)) < 0.5
        lows, highs = np.transpose(greedy.layout.spans)
        np.put_along_axis(masks, rng.integers(lows, highs, (CHECKED_ROWS, len(lows))), True, 1)
    return inputs


def _open_axes(greedy: GreedyPolicy, examples: tuple[torch.Tensor, ...]) -> tuple[dict[int, Any], ...]:
    """The batch's, and those that grow with a `SetPolicy`'s number of items."""
    batch, table = torch.export.Dim("batch"), greedy.table
    if table is None:
        return tuple({0: batch} for _ in examples)
    counts = [
        table.items[key].n_axes if key in table.items else 0 if key in table.context else ndim
        for key, ndim in table.ndims.items()
    ]
    counts.append(examples[-1].ndim - 1)
    return tuple({0: batch} | dict.fromkeys(range(1, count + 1), torch.export.Dim.AUTO) for count in counts)


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """It also keeps what torch's compiler would change: that switches off the checks of distributions."""
    logger, validates = logging.getLogger("torch.onnx"), internals.distributions_validate()
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
        torch.distributions.Distribution.set_default_validate_args(validates)


def _as_onnx(greedy: GreedyPolicy, inputs: dict[str, np.ndarray]) -> bytes:
    examples = tuple(torch.tensor(values[:7]) for values in inputs.values())
    paths = [path for path, _, _ in greedy.own_layout.leaf_columns()] if greedy.own_layout else [()]
    with _quiet_exporter():
        program: Any = torch.onnx.export(
            greedy,
            examples,
            input_names=list(inputs),
            output_names=["_".join(map(str, ("action", *path))) for path in paths],
            dynamic_shapes=(_open_axes(greedy, examples),),
            dynamo=True,
            verbose=False,
        )
    return program.model_proto.SerializeToString()


def _compare(agent: Agent, greedy: GreedyPolicy, inputs: list[np.ndarray], outputs: list[np.ndarray]) -> None:
    parts, layout = dict(zip(agent.parts, inputs, strict=False)), greedy.own_layout
    own = (parts[key] for key in greedy.leaves)
    obs = (
        map_leaves(lambda _: next(own), agent.adapter.arguments[0])
        if greedy.leaves
        else parts.get(None, parts)
    )
    ours, _ = agent.predict(obs, inputs[-1] if agent.takes_masks else None)
    if layout is None:
        agrees = ours.shape == outputs[0].shape and np.allclose(ours, outputs[0], _TOLERANCE, _TOLERANCE)
    else:
        columns = [own for _, _, own in layout.leaf_columns()]
        order = np.argsort([own.start for own in columns])
        theirs = np.hstack([outputs[index].reshape(len(ours), -1) for index in order])
        choices = theirs[:, : len(layout.sizes)].astype(int) - layout.starts
        agrees = bool((choices >= 0).all())
        if agrees:  # Rounding may break a tie the other way, so compare what the two actions score.
            with torch.no_grad():
                tensors = list(map(torch.tensor, inputs))
                merits = [
                    greedy.merits(tensors, torch.tensor(one)) for one in (layout.choices(ours), choices)
                ]
            agrees = np.allclose(merits[0], merits[1], _TOLERANCE, _TOLERANCE)
    if not agrees:
        raise VecmaskError(
            f"the exported {type(greedy.policy).__name__} does not act as the torch policy does, "
            "so nothing was written. Use vecmask.load."
        )
