"""Write a run's deterministic policy as ONNX, and check the file against the policy."""

import logging
import math
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from gymnasium import spaces

from vecmask.algos.agent import Agent
from vecmask.errors import ConfigError, Problem, VecmaskError, one_line
from vecmask.masks.layout import MaskLayout
from vecmask.nested import map_leaves
from vecmask.results.greedy import GreedyPolicy
from vecmask.runs.files import replacing
from vecmask.runs.loading import load
from vecmask.runs.saved import SavedRun
from vecmask.vec.keys import safe_key

CHECKED_ROWS = 256
_TOLERANCE = 1e-4


def export(run_folder: Path, path: Path) -> list[str]:
    """Write the file, if it acts as the agent does, and return a line about each input and output."""
    run, agent = SavedRun.at(run_folder)[0], load(run_folder)
    if problems := [Problem(str(run_folder), *reason) for reason in _unsupported_reasons(run, agent)]:
        raise ConfigError(*problems)
    greedy = GreedyPolicy(agent).eval()
    inputs = _samples(agent, greedy, list(map(tuple, run.recorded_plan.get("observation_shapes", ()))))
    try:
        data = _as_onnx(greedy, inputs)
        session = onnxruntime.InferenceSession(data, providers=["CPUExecutionProvider"])
    except Exception as error:
        cause = one_line(error.__cause__ or error)[:300]
        what = f"its {type(greedy.policy).__name__} cannot be exported: {cause}."
        fix = "Use layers that torch.onnx supports, or vecmask.load."
        raise ConfigError(Problem(str(run_folder), what, fix)) from error
    for count in (1, CHECKED_ROWS):
        batch = {name: values[:count] for name, values in inputs.items()}
        _compare(agent, greedy, list(batch.values()), session.run(None, batch))
    with replacing(path) as file:
        file.write(data)
    return [
        f"{side:<7} {end.name}  {end.type[7:-1]} ({', '.join(map(str, end.shape))})"
        for side, ends in (("input", session.get_inputs()), ("output", session.get_outputs()))
        for end in ends
    ]


def _unsupported_reasons(run: SavedRun, agent: Agent) -> Iterator[tuple[str, str]]:
    instead = "Use vecmask.load, which does."
    if run.config.algorithm.recurrent:
        yield f"{run.config.algo} is recurrent, and the exported policy keeps no LSTM state.", instead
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


def _samples(agent: Agent, greedy: GreedyPolicy, raw_shapes: list[tuple[int, ...]]) -> dict[str, np.ndarray]:
    """Observations like those of training, as far as `obs_rms` tells, and random masks."""
    rng, inputs = np.random.default_rng(0), {}
    for key, space in agent.parts.items():
        shapes = [shape for shape, _ in agent.frame_shapes(key)]
        shape = (CHECKED_ROWS, *next((shape for shape in shapes if shape in raw_shapes), shapes[0]))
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


def _as_onnx(greedy: GreedyPolicy, inputs: dict[str, np.ndarray]) -> bytes:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    examples = tuple(torch.tensor(values[:7]) for values in inputs.values())
    paths = [path for path, _, _ in greedy.own_layout.leaf_columns()] if greedy.own_layout else [()]
    with warnings.catch_warnings(action="ignore"):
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
