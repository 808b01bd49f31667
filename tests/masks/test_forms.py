"""A mask of any shape or type is read alike wherever it comes from, or refused with the way out."""

import io
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.vec_env import DummyVecEnv

import vecmask
from tests import toys
from tests.helpers import SMALL, check, finish, text_of
from vecmask import MaskedDummyVecEnv, MaskError, VecActionMasker
from vecmask.algos.agent import Agent
from vecmask.envs.roster import AgentSpaces
from vecmask.vec.stack import build_stack

envs = pytest.importorskip("tests.masks.envs")

GRID = spaces.MultiDiscrete(np.tile([2, 4], (3, 2, 1)))
TINY = {"n_steps": 8, "batch_size": 8, "n_epochs": 1}
DTYPES = [np.dtype(code) for code in "?bBhHiIqQefdg"] + [np.dtype(">i4"), np.dtype(object)]
SHAPES = [
    (spaces.Discrete(12), [(12,), (3, 4), (2, 3, 2), (1, 12, 1)]),
    (GRID, [(36,), (3, 2, 6), (6, 6), (3, 12), (1, 3, 2, 6, 1)]),
    (spaces.MultiDiscrete(GRID.nvec.ravel()), [(3, 2, 6), (6, 6)]),
    (spaces.MultiDiscrete(np.full((2, 3), 4)), [(2, 3, 4), (6, 4)]),
    (spaces.MultiDiscrete([4, 4, 4]), [(3, 4), (3, 1, 4), (12, 1), (3, 2, 2)]),
    (spaces.MultiBinary((2, 3)), [(2, 3, 2), (6, 2)]),
]
CONTAINERS = [
    np.asarray,
    np.asfortranarray,
    np.ndarray.tolist,
    lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
    lambda array: torch.tensor(array.tolist()),
    lambda array: list(torch.tensor(array.tolist(), dtype=torch.float16, requires_grad=True)),
]


def read(mask, space, name="action_masks", **options):
    env = toys.Scripted([mask])
    env.action_space, env.legal_actions = space, mask
    return MaskedDummyVecEnv([lambda: env], action_mask=f"env:{name}", **options).action_masks()[0]


def some_flags(space, seed):
    """Each dimension has a legal value."""
    sizes = np.ravel(space.nvec) if hasattr(space, "nvec") else [2] * 6 if space.shape else [space.n]
    rng = np.random.default_rng(seed)
    return np.concatenate([(rng.random(n) < 0.5) | (np.arange(n) == rng.integers(n)) for n in sizes])


@settings(max_examples=60)
@given(st.sampled_from(SHAPES), st.sampled_from(DTYPES), st.sampled_from(CONTAINERS), st.integers(0, 999))
def test_flags_are_read_alike_in_any_plain_shape_dtype_and_container(case, dtype, container, seed):
    space, shapes = case
    flags = some_flags(space, seed)
    if dtype == np.longdouble and container in CONTAINERS[-2:]:
        dtype = float  # torch has no such number.
    for shape in shapes:
        assert read(container(flags.reshape(shape).astype(dtype)), space).tolist() == flags.tolist()


@pytest.mark.parametrize(
    ("space", "mask", "expected"),
    [
        (spaces.MultiDiscrete([2, 3]), [torch.tensor([0, 1]), np.array([1.0, 0, 1])], [0, 1, 1, 0, 1]),
        (spaces.MultiDiscrete([4, 2]), [np.eye(2), [False, True]], [1, 0, 0, 1, 0, 1]),
        (spaces.MultiDiscrete([[2, 3]] * 2), [[[0, 1], [1, 0, 0]]] * 2, [0, 1, 1, 0, 0] * 2),
        (spaces.MultiDiscrete([[2, 3]] * 2), np.array([[[0, 1, 0], [1, 0, 0]]] * 2), [0, 1, 1, 0, 0] * 2),
        (spaces.MultiDiscrete([3, 3]), [{0, 1}, range(1, 3)], [1, 1, 0, 0, 1, 1]),
        (spaces.Discrete(2), {1, 0}, [1, 1]),
        (spaces.Discrete(2), range(2), [1, 1]),
        (spaces.Discrete(3, start=-1), frozenset({-1.0, 1.0}), [1, 0, 1]),
    ],
)
def test_a_mask_for_each_dimension_and_a_set_of_actions_need_no_setting(space, mask, expected):
    assert read(mask, space).tolist() == expected


def test_a_table_may_have_any_type_and_further_axes_of_one():
    table = np.arange(12).reshape(3, 4) % 5 == 0
    for mask in (torch.tensor(table * 1.0, requires_grad=True)[..., None], table.astype(object)):
        assert read(mask, spaces.MultiDiscrete([3, 4])).tolist() == table.tolist()


@pytest.mark.parametrize(
    ("space", "mask", "said"),
    [
        (spaces.Discrete(3), np.array([0, -np.inf, 0]), "that is `mask == 0`"),
        (spaces.Discrete(3), np.array([0, -1e9, 0]), "that is `mask == 0`"),
        (spaces.Discrete(3), np.zeros(3), "True or 1 must mean legal"),
        (spaces.Discrete(3), [1, -1, 1], "True or 1 for a legal action"),
        (spaces.Discrete(3), [0.5, 0.5, 0], "True or 1 for a legal action"),
        (spaces.Discrete(3), [1, np.nan, 0], "True or 1 for a legal action"),
        (spaces.Discrete(3), np.ma.array([1, 1, 1], mask=[0, 1, 0]), "list, array or tensor"),
        (spaces.MultiDiscrete([2, 2, 2]), np.ones((2, 3), bool), "on the last axis"),
        (spaces.MultiDiscrete([2, 4]), [[1, 1, 1, 1], [1, 1]], "on the last axis"),
        (GRID, np.ones((6, 3, 2), bool), "on the last axis"),
        (GRID, np.ones((2, 3, 6), bool), "on the last axis"),
        (spaces.MultiDiscrete(np.full((2, 3), 3)), np.ones((3, 2, 3), bool), "on the last axis"),
    ],
)
@pytest.mark.parametrize("mask_format", ["auto", "flags"])
def test_what_is_in_doubt_is_refused_even_as_flags(space, mask, said, mask_format):
    with pytest.raises(MaskError, match=said):
        read(mask, space, action_mask_format=mask_format)


@pytest.mark.parametrize(
    ("space", "mask", "other"),
    [
        (spaces.MultiDiscrete([2, 2]), np.eye(2)[:, None], "table"),
        (spaces.MultiDiscrete(np.full((2, 2), 2)), np.array([[0, 1, 0, 1], [1, 0, 0, 1]]), "combinations"),
    ],
)
def test_a_shape_with_two_readings_is_read_only_as_stated(space, mask, other):
    with pytest.raises(MaskError, match=f"set action_mask_format to .*{other}"):
        read(mask, space, "legal_actions")
    assert read(mask, space, "legal_actions", action_mask_format="flags").tolist() == mask.ravel().tolist()
    assert read(mask, space, "legal_actions", action_mask_format=other).shape == tuple(space.nvec.ravel())


def test_counts_are_flags_only_where_the_user_has_said_so():
    make = partial(toys.Scripted, [np.array([1, 0, 1]), np.array([0, 255, 2])])
    stated, found = MaskedDummyVecEnv([make], action_mask_format="flags"), MaskedDummyVecEnv([make])
    stated.reset(), stated.step([0]), found.reset()
    assert stated.action_masks().tolist() == [[False, True, True]]
    with pytest.raises(MaskError, match="set action_mask_format: flags"):
        found.step([0])


@pytest.mark.slow
@pytest.mark.parametrize("kind", envs.KINDS)
@pytest.mark.parametrize(
    ("source", "mask_format"),
    [
        ("obs/action_mask/board", "auto"),
        ("info/action_mask/set", "auto"),
        ("info/action_mask/counts", "flags"),
    ],
)
def test_every_kind_of_env_may_write_its_mask_so(kind, source, mask_format, closing):
    report = check(envs.flags_for(kind, sources=[source]), f"-params action_mask_format:{mask_format}")
    venv = closing(build_stack(report.plan, 2, 0))
    venv.reset()
    for step in range(9):
        assert (venv.action_masks() == (np.arange(6) != step % 4)).all()
        venv.step(np.full(venv.num_envs, 5))


@pytest.mark.parametrize("publish", ["info", "method"])
@pytest.mark.slow
def test_a_batch_may_give_its_masks_as_one_tensor(publish, closing):
    flags = f"--algo ppo_mask --env {envs.__name__}:TensorCounters --vec-env native"
    report = check(flags, f"--env-kwargs publish:{publish}")
    assert not report.problems, text_of(report.problems)
    venv = closing(build_stack(report.plan, 3, 0))
    venv.reset(), venv.step(np.zeros(3, int)), venv.step(np.ones(3, int))
    assert venv.action_masks().argmax(axis=1).tolist() == [0, 2, 2]


def test_a_function_of_the_batch_may_give_grids_or_a_batch_for_each_part():
    flags = np.stack([some_flags(GRID, seed) for seed in range(2)])
    parts = spaces.Dict({"a": spaces.MultiDiscrete([2, 4]), "b": spaces.MultiDiscrete([2, 4] * 5)})
    cases = [(GRID, torch.tensor(flags).reshape(2, 3, 2, 6)), (parts, {"a": flags[:, :6], "b": flags[:, 6:]})]
    for space, masks in cases:
        inner = MaskedDummyVecEnv([partial(toys.Noise, action_space=space)] * 2)
        venv = VecActionMasker(inner, lambda venv, obs, masks=masks: masks, action_mask_format="flags")
        venv.reset()
        assert venv.action_masks().tolist() == flags.tolist()


def test_a_stock_vec_env_may_give_a_mask_for_each_dimension():
    make = partial(toys.Scripted, [[[0, 1], [0, 0, 1]]], spaces.MultiDiscrete([2, 3]))
    model = vecmask.MaskablePPO("MlpPolicy", DummyVecEnv([make]), **TINY).learn(8)
    assert (model.rollout_buffer.actions.reshape(-1, 2) == [1, 2]).all()


@pytest.mark.parametrize(
    "make_model",
    [
        partial(vecmask.MaskablePPO, "MlpPolicy", **TINY),
        partial(vecmask.MaskableRecurrentPPO, "MlpLstmPolicy", policy_kwargs={"lstm_hidden_size": 4}, **TINY),
        partial(vecmask.MaskableDQN, "MlpPolicy", buffer_size=8),
    ],
)
def test_predict_takes_a_mask_as_any_env_gives_it(make_model):
    model = make_model(toys.Scripted([np.ones(6, bool)], spaces.Discrete(6)))
    only_four, obs = np.arange(6) == 4, np.zeros((2, 1), np.float32)
    for predict in (model.predict, Agent(model).predict):
        for form in ("floats", "board", "objects", "tensor", "indices", "float_indices", "set"):
            write = envs.FORMS[form]
            assert predict(obs[0], action_masks=write(only_four))[0] == 4
            masks = [write(only_four), write(only_four[::-1])]
            assert predict(obs, action_masks=masks)[0].tolist() == [4, 1]
        for wrong in (envs.FORMS["logits"](only_four), only_four * 255, [1, 0], np.ones((6, 2), bool)):
            with pytest.raises(MaskError, match="Pass flags as bools"):
                predict(obs[0], action_masks=wrong)
    with pytest.raises(MaskError, match="3 masks for 2 observations"):
        Agent(model).predict(obs, [{0}, {1}, {2}])


def test_predict_takes_the_masks_of_a_grid_for_one_observation_and_for_a_batch():
    orders = np.array([GRID.sample(), GRID.sample()])
    masks = np.concatenate([orders[..., :1] == np.arange(2), orders[..., 1:] == np.arange(4)], axis=-1)
    model = vecmask.MaskablePPO("MlpPolicy", MaskedDummyVecEnv([partial(toys.Scripted, masks, GRID)]), **TINY)
    obs = np.zeros((2, 1), np.float32)
    assert model.predict(obs[0], action_masks=masks[0])[0].tolist() == orders[0].tolist()
    assert model.predict(obs, action_masks=masks)[0].tolist() == orders.tolist()
    with pytest.raises(MaskError, match="expected 36 flags"):
        model.predict(obs[0], action_masks=masks[0].transpose(2, 0, 1))


def test_a_saved_model_knows_that_its_env_lists_the_legal_actions():
    make = partial(toys.Scripted, [[1]], spaces.Discrete(2))
    venv = MaskedDummyVecEnv([make], action_mask_format="indices")
    vecmask.MaskablePPO("MlpPolicy", venv, **TINY).save(file := io.BytesIO())
    model, obs = vecmask.MaskablePPO.load(file), np.zeros(1, np.float32)
    assert [model.predict(obs, action_masks=mask)[0] for mask in ([1], [0], [False, True])] == [1, 0, 1]
    with pytest.raises(MaskError, match="could be flags or the legal actions themselves"):
        model.predict(obs, action_masks=[0, 1])


@pytest.mark.slow
def test_the_agent_of_a_run_takes_counts_if_its_env_gave_them(tmp_path):
    flags = envs.flags_for("single", sources=["info/action_mask/counts"])
    folder = finish(flags, "-n 32 --eval-freq -1 -f", tmp_path, f"-params {SMALL} action_mask_format:flags")
    obs = envs.Cards().reset()[0]
    assert vecmask.load(folder.path).predict(obs, [0, 0, 0, 255, 0, 0])[0] == 3


def test_an_agent_with_fewer_actions_than_the_others_has_its_mask_read_before_it_is_padded():
    env = toys.Scripted([np.ones(6, bool)], spaces.Discrete(6))
    action_spaces = {"few": spaces.Discrete(4), "many": env.action_space}
    roster = AgentSpaces(dict.fromkeys(action_spaces, env.observation_space), action_spaces)
    agent = Agent(vecmask.MaskablePPO("MlpPolicy", env, **TINY), roster=roster)
    obs = np.zeros(1, np.float32)
    for mask in ([[0, 0], [1, 0]], {2}, np.arange(6) == 2):
        assert agent.predict(obs, mask, agent="few")[0] == 2
    with pytest.raises(MaskError, match="expected 4 flags"):
        agent.predict(obs, [-np.inf, -np.inf, 0, -np.inf], agent="few")
