"""What the kernels take: records of arrays and numbers, which Python fills in and a kernel reads.

Weights and the optimizer's state are views of torch's own tensors.
"""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, dataclass_transform, get_args, get_origin

import numpy as np

Floats = Annotated[np.ndarray, np.float32, 1]
Matrix = Annotated[np.ndarray, np.float32, 2]
Ints = Annotated[np.ndarray, np.int64, 1]
Indices = Annotated[np.ndarray, np.uint64, 1]
"""Unsigned, so that numba does not test each for whether it counts from the end."""
IntMatrix = Annotated[np.ndarray, np.int64, 2]
Flags = Annotated[np.ndarray, np.bool_, 1]
FlagMatrix = Annotated[np.ndarray, np.bool_, 2]

WORDS_PER_FIELD = 3
"""A number or an address, and then up to two lengths."""


@dataclass_transform(kw_only_default=True)
class Struct:
    """A record of ints, floats, arrays, other structs, and lists of those. Arrays are shared, not copied.

    :ivar address: what a kernel is called with
    """

    fields: ClassVar[dict[str, tuple[int, Any]]]
    """Each field's first word and its annotation."""

    def __init_subclass__(cls) -> None:
        annotations = enumerate(cls.__annotations__.items())
        cls.fields = {name: (index * WORDS_PER_FIELD, kind) for index, (name, kind) in annotations}

    def __init__(self, **values: Any) -> None:
        self._words = np.zeros(len(self.fields) * WORDS_PER_FIELD, np.int64)
        self._lists: dict[str, np.ndarray] = {}
        self.address: int = self._words.ctypes.data
        for name in self.fields:
            setattr(self, name, values[name])

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.fields:
            first, kind = self.fields[name]
            if kind is int:
                self._words[first] = value
            elif kind is float:
                self._words.view(np.float64)[first] = value
            else:
                words = self._words_of(name, kind, value)
                self._words[first : first + len(words)] = words
        vars(self)[name] = value  # Which also keeps its memory alive.

    def _words_of(self, name: str, kind: Any, value: Any) -> tuple[int, ...]:
        if get_origin(kind) is list:
            addresses = self._lists[name] = np.array([item.address for item in value], np.int64)
            return addresses.ctypes.data, len(value)
        if get_origin(kind) is not Annotated:
            return (value.address,)
        _, dtype, ndim = get_args(kind)
        if value.dtype != dtype or value.ndim != ndim or not value.flags.c_contiguous:
            raise TypeError(f"{name} must be a contiguous {ndim}-d array of {dtype.__name__}")
        return value.ctypes.data, *value.shape

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.fields}

    def __setstate__(self, values: dict[str, Any]) -> None:
        Struct.__init__(self, **values)


def scratch(size: int) -> np.ndarray:
    """Return float32 zeros that start on a cache line, and share none with another thread's array."""
    memory = np.zeros(size + 32, np.float32)
    start = -memory.ctypes.data % 64 // 4
    return memory[start : start + size]


LANES = 16
"""The floats that a matrix product takes at once. Its columns are padded to a multiple of that."""

BLOCK = 64
"""The rows of a minibatch that pass through a net together, so that their activations stay in the cache."""

IDENTITY, TANH, RELU, ELU, SILU, GELU = range(6)
CATEGORICAL, BERNOULLI, GAUSSIAN, STATE_DEPENDENT = range(4)
ACTED, OUT_OF_RANGE, NOT_FINITE = range(3)

ACTOR, CRITIC, BOTH = 1, 2, 3
"""A thread's share of a PPO update."""

POLICY_LOSS, ENTROPY, APPROX_KL, CLIP_FRACTION, ACTOR_SQUARES, VALUE_LOSS, CRITIC_SQUARES, STOPPED = range(8)
"""The columns of a PPO update's log, which has a row for each minibatch."""


def padded(size: int) -> int:
    return (size + LANES - 1) // LANES * LANES


class Inputs(Struct):
    """Observations, a row each. A net sees `width` features: the numbers, and the choices as one-hot runs."""

    numbers: Matrix
    number_features: Ints
    choices: IntMatrix
    first_features: Ints
    sizes: Ints
    width: int
    is_sparse: int
    """There are so few ones that adding up their weights is quicker than a product."""


class Layer(Struct):
    """activation(weights x + bias), where `alpha` shapes the negative side of ELU and LeakyReLU."""

    weights: Matrix
    bias: Floats
    activation: int
    alpha: float


class Distribution(Struct):
    """An action distribution. `ends` has the end of each dimension's logits, and `log_std` a Gaussian's.

    With gSDE, which is `STATE_DEPENDENT`, `log_std` has a row for each input of the last layer, end to end.
    """

    kind: int
    ends: Ints
    log_std: Floats


WITH_LOGITS = -2
"""In the place of an actor's seed: take the likeliest action, and keep the logits."""


class Acting(Struct):
    """A batch to act on. `masks` may have no columns. Actions go into `choices`, or else into `numbers`."""

    layers: list[Layer]
    distribution: Distribution
    inputs: Inputs
    masks: FlagMatrix
    choices: IntMatrix
    numbers: Matrix
    logits: Matrix
    """Written only with `WITH_LOGITS`, and only for the legal actions."""
    activations: Matrix
    """Room for a layer's input, its output and its slopes."""
    legal: Ints


class Trace(Struct):
    """What a layer keeps of a block for the backward pass, and where its gradients go."""

    outputs: Floats
    slopes: Floats
    d_outputs: Floats
    d_weights: Matrix
    d_bias: Floats


class Net(Struct):
    """An MLP with room for one block. Only the `wanted` outputs of its last layer are worked out."""

    layers: list[Layer]
    traces: list[Trace]
    features: Floats
    ones: Indices
    transposed: Floats
    products: Floats
    wanted_weights: Floats
    wanted_bias: Floats
    wanted: Ints
    is_wanted: Flags
    counting: Ints
    """0, 1, 2, ..."""
    sums: Floats
    """Its thread's own row of the log, so that two do not write to one cache line."""

    @classmethod
    def of(cls, layers: Sequence[Layer]) -> "Net":
        shapes = [layer.weights.shape for layer in layers]
        traces = [
            Trace(
                outputs=scratch(padded(n_out) * BLOCK),
                slopes=scratch(n_out * BLOCK),
                d_outputs=scratch(n_out * BLOCK),
                d_weights=scratch(n_out * n_in).reshape(n_out, n_in),
                d_bias=scratch(n_out),
            )
            for n_out, n_in in shapes
        ]
        widest = max(map(max, shapes))
        n_outputs, n_last = shapes[-1]
        return cls(
            layers=list(layers),
            traces=traces,
            features=scratch(padded(shapes[0][1]) * BLOCK),
            ones=np.zeros(BLOCK, np.uint64),
            transposed=scratch(padded(widest) * BLOCK),
            products=scratch(max(n_out * padded(n_in) for n_out, n_in in shapes)),
            wanted_weights=scratch(n_outputs * n_last),
            wanted_bias=scratch(n_outputs),
            wanted=np.zeros(n_outputs, np.int64),
            is_wanted=np.zeros(n_outputs, bool),
            counting=np.arange(max(widest, BLOCK), dtype=np.int64),
            sums=scratch(STOPPED + 1),
        )


class Parameter(Struct):
    """One tensor, flat, with its gradient and Adam's state for it."""

    values: Floats
    gradient: Floats
    exp_avg: Floats
    exp_avg_sq: Floats
    step: Floats


class Adam(Struct):
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    is_decoupled: int
    max_grad_norm: float


class ActorCritic(Struct):
    """A policy of two MLPs. `rows` and `statistics` are room for a block's rows and some numbers on each.

    :ivar squares: with gSDE, those of the inputs of the actor's last layer, with a column for each row
    :ivar variances: with gSDE, of each action
    """

    actor: Net
    critic: Net
    distribution: Distribution
    d_log_std: Floats
    rows: Ints
    statistics: Matrix
    squares: Matrix
    variances: Matrix


class Rollout(Struct):
    """A row for each step of each env. `masks` has no columns if there are none."""

    inputs: Inputs
    masks: FlagMatrix
    actions: Matrix
    log_probs: Floats
    values: Floats


class Gae(Struct):
    """The arrays of a rollout buffer, `(steps, envs)`."""

    rewards: Matrix
    values: Matrix
    episode_starts: Matrix
    last_values: Floats
    last_starts: Floats
    advantages: Matrix
    gamma: float
    gae_lambda: float


class PpoUpdate(Struct):
    """Minibatch i is `order[bounds[i] : bounds[i + 1]]`. A limit that is not set is infinite."""

    actor_parameters: list[Parameter]
    critic_parameters: list[Parameter]
    adam: Adam
    rollout: Rollout
    advantages: Floats
    returns: Floats
    order: Ints
    bounds: Ints
    clip_range: float
    clip_range_vf: float
    normalize_advantage: int
    ent_coef: float
    vf_coef: float
    has_critic: int
    target_kl: float
    log: Matrix
    arrivals: Ints
    """For each meeting of the two threads, of which a minibatch has up to two, who has come."""
    patience: int
    """How often a thread looks for the other before it gives up."""


class DqnUpdate(Struct):
    """One minibatch. A row's target is `reward + discount * (the best legal value of its next state)`."""

    online: Net
    target: Net
    parameters: list[Parameter]
    adam: Adam
    double_q: int
    inputs: Inputs
    actions: Ints
    rewards: Floats
    discounts: Floats
    next_inputs: Inputs
    next_masks: FlagMatrix
    rows: Ints
    targets: Floats
    loss: Floats
