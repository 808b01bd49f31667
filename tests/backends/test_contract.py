"""One suite over every backend. To put a new one to it, add a row to CASES."""

import copy
import sys

import numpy as np
import pytest

from tests import processes, toys
from tests.helpers import SMALL, check, enjoy, finish, record_of, text_of
from vecmask import MaskedDummyVecEnv, MaskError, WorkerError
from vecmask.backends.cluster import Cluster, Connection
from vecmask.backends.contract import BackendConfig, StepBatch
from vecmask.backends.factory import make_backend
from vecmask.config.backends import BACKENDS
from vecmask.config.plan import EnvSource
from vecmask.envs.recipe import EnvRecipe
from vecmask.masks.options import MaskOptions
from vecmask.nested import leaves, take
from vecmask.vec.adapter import BackendVecEnv

envs = pytest.importorskip("tests.backends.envs")
pytest.importorskip("envpool")

HERE = "tests.backends.envs"
# name: (--vec-env, env, its API, its arguments)
CASES = {
    "dummy": ("dummy", f"{HERE}:Quirky", "gym", {}),
    "subproc": ("subproc", f"{HERE}:Quirky", "gym", {}),
    "ray": ("ray", f"{HERE}:Quirky", "gym", {}),
    "envpool": ("envpool", "Knapsack-v1", "envpool", {}),
    "native, same step": ("native", f"{HERE}:vectorised", "native", {}),
    "native, next step": ("native", f"{HERE}:vectorised", "native", {"mode": "NextStep"}),
    "parallel on dummy": ("dummy", f"{HERE}:Pair", "parallel", {}),
    "parallel on subproc": ("subproc", f"{HERE}:Pair", "parallel", {}),
    "aec on dummy": ("dummy", f"{HERE}:in_turns", "aec", {}),
    "aec on subproc": ("subproc", f"{HERE}:in_turns", "aec", {}),
}
MARKED = {
    name: pytest.param(name, marks=[pytest.mark.slow] * BACKENDS[case[0]].is_remote)
    for name, case in CASES.items()
}
OF_OUR_ENV = [MARKED[name] for name, case in CASES.items() if case[1].startswith(HERE)]
WITH_SINGLE_ENVS = [MARKED[name] for name, case in CASES.items() if not BACKENDS[case[0]].is_vectorised]
WITH_WORKERS = [MARKED[name] for name, case in CASES.items() if BACKENDS[case[0]].has_workers]
SEEDS = [1, 2, 3]


@pytest.fixture(params=list(MARKED.values()))
def case(request):
    return request.param


@pytest.fixture(scope="module")
def local_ray():
    """Held, so that each backend need not start its own."""
    with processes.kept():
        connection = Connection(Cluster(), "--vec-env ray")
    yield sys.modules["ray"]
    connection.close()


@pytest.fixture
def make(case, closing, request):
    vec_env, env, api, own = CASES[case]
    n_workers = 2
    if BACKENDS[vec_env].is_remote:
        request.getfixturevalue("local_ray")
        # An actor takes a second to start, and one is enough to show what a difficult env does.
        n_workers = 1 if request.cls is TestWithADifficultEnv else 2

    def backend(on_empty="error", mask_format="auto", monitor_dir=None, is_reference=False, **kwargs):
        """A reference, with which the backend under test is compared, needs no workers."""
        masks = MaskOptions("auto", mask_format, on_empty)
        source = EnvSource(env, ":" in env, api=api, obeys_reset_mask=True)
        config = BackendConfig(
            EnvRecipe(source, own | kwargs, masks=masks), 3, 0, masks, monitor_dir, n_workers=n_workers
        )
        if is_reference and BACKENDS[vec_env].has_workers:
            return closing(make_backend("dummy", config))
        return closing(make_backend(vec_env, config))

    return backend


def mask_in(obs):
    return obs["action_mask"] > 0 if isinstance(obs, dict) else obs[..., :5] > 0


def play(backend, steps=40):
    batches = [backend.reset(SEEDS)]
    for _ in range(steps):
        backend.send(batches[-1].masks.argmax(1))
        batches.append(backend.recv())
    return batches


def test_every_row_of_the_backend_table_is_tested():
    assert {case[0] for case in CASES.values()} == set(BACKENDS)


@pytest.mark.slow
def test_a_local_ray_is_on_loopback(local_ray):
    assert [node["NodeManagerAddress"] for node in local_ray.nodes()] == ["127.0.0.1"]


def test_a_batch_has_a_row_for_each_slot_and_the_masks_of_its_own_observations(make):
    backend = make()
    batches, n = play(backend), 3 * backend.slots_per_env
    assert set(batches[0].reset_infos) == set(range(n))
    for batch in batches:
        assert type(batch) is StepBatch
        assert all(len(array) == n for _, array in leaves(batch.obs))
        assert (batch.rewards.shape, batch.rewards.dtype, len(batch.infos)) == ((n,), np.float32, n)
        for flags in (batch.terminated, batch.truncated, batch.valid):
            assert (flags.shape, flags.dtype) == ((n,), bool)
        assert batch.valid.all()
        np.testing.assert_equal(batch.masks, mask_in(batch.obs), strict=True)
    np.testing.assert_equal(backend.masks(), batches[-1].masks)


def test_an_episode_ends_with_its_final_observation_its_statistics_and_a_reset(make, tmp_path):
    backend = make(monitor_dir=tmp_path)
    returns, ends, count = np.zeros(backend.num_slots), 0, backend.slots_per_env
    for batch in play(backend)[1:]:
        returns += batch.rewards
        ended = (batch.terminated | batch.truncated).nonzero()[0].tolist()
        assert sorted(batch.final_obs) == sorted(batch.reset_infos) == ended
        assert sorted(batch.final_masks) == (batch.truncated & ~batch.terminated).nonzero()[0].tolist()
        for slot, mask in batch.final_masks.items():
            np.testing.assert_equal(mask, mask_in(batch.final_obs[slot]))
        for slot in ended[::count]:
            assert batch.infos[slot]["episode"]["r"] == pytest.approx(
                returns[slot : slot + count].mean(), abs=1e-4
            )
            with pytest.raises(AssertionError):
                np.testing.assert_equal(batch.final_obs[slot], take(batch.obs, slot))
            returns[slot : slot + count], ends = 0, ends + 1
    assert ends >= 3
    assert sum(len(file.read_text().splitlines()) - 2 for file in tmp_path.glob("*.monitor.csv")) == ends


def test_seeds_repeat_and_a_batch_is_the_callers_own(make):
    backend = make()
    first = [backend.reset(SEEDS)]
    copies = copy.deepcopy(first)
    for _ in range(5):
        first.append(backend.step_randomly(first[-1].masks))
        copies.append(copy.deepcopy(first[-1]))
    np.testing.assert_equal([batch[:8] for batch in first], [batch[:8] for batch in copies])
    np.testing.assert_equal(backend.reset(SEEDS).obs, first[0].obs)
    with pytest.raises(AssertionError):
        np.testing.assert_equal(backend.reset([7, 8, 9]).obs, first[0].obs)


def test_the_adapter_gives_sb3s_infos(make):
    venv, batches = BackendVecEnv(make()), play(make(is_reference=True), 30)
    venv.seed(SEEDS[0])
    np.testing.assert_equal(venv.reset(), batches[0].obs)
    for batch in batches[1:]:
        obs, rewards, dones, infos = venv.step(np.stack(venv.env_method("action_masks")).argmax(1))
        np.testing.assert_equal((obs, rewards, dones), (*batch[:2], batch.terminated | batch.truncated))
        for slot, info in enumerate(infos):
            assert info["TimeLimit.truncated"] == (batch.truncated[slot] and not batch.terminated[slot])
            np.testing.assert_equal(info.get("terminal_observation"), batch.final_obs.get(slot))
            np.testing.assert_equal(info.get("terminal_action_mask"), batch.final_masks.get(slot))
            assert "no_transition" not in info
    assert (venv.has_attr("no_such"), venv.get_attr("render_mode")) == (False, [None] * venv.num_envs)
    venv.close()
    with pytest.raises(WorkerError, match="closed"):
        venv.reset()


def test_some_envs_are_reset_and_the_others_go_on(make):
    backend = make()
    before = play(backend, 1)[-1]
    after, is_picked = (
        backend.reset(env_ids=np.array([1])),
        np.arange(backend.num_slots) // backend.slots_per_env == 1,
    )
    np.testing.assert_equal(after.valid, is_picked)
    np.testing.assert_equal(take(after.obs, ~is_picked), take(before.obs, ~is_picked))
    np.testing.assert_equal(after.masks, mask_in(after.obs))
    assert (sorted(after.reset_infos), after.rewards.any()) == (is_picked.nonzero()[0].tolist(), False)


@pytest.mark.parametrize("case", [*WITH_SINGLE_ENVS, "envpool"])
def test_some_envs_step_and_the_others_give_invalid_rows(make):
    backend, whole = make(), play(make(is_reference=True), 1)
    first, count = backend.reset(SEEDS), backend.slots_per_env
    slots = np.r_[2 * count : 3 * count, 0:count]
    backend.send(first.masks.argmax(1)[slots], np.array([2, 0]))
    batch, idle = backend.recv(), slice(count, 2 * count)
    assert batch.valid.nonzero()[0].tolist() == sorted(slots)
    np.testing.assert_equal(take(batch[:4], slots), take(whole[1][:4], slots))
    np.testing.assert_equal(take(batch[:4], idle), take(first[:4], idle))


def without_times(infos):
    return [info | {"episode": info["episode"] | {"t": 0}} if "episode" in info else info for info in infos]


@pytest.mark.parametrize("case", WITH_WORKERS)
@pytest.mark.parametrize("keeps_infos", [True, False])
def test_collect_gives_the_steps_of_send_and_recv(make, keeps_infos):
    ahead, stepped, actor = make(), make(is_reference=True), envs.TakingTurns()
    _, batch = ahead.reset(SEEDS), stepped.reset(SEEDS)
    for n_steps in (40, 1, 7):  # Each goes on where the last has ended.
        actor.begin(range(stepped.num_slots), [])
        collected, starts = list(envs.steps_in_workers(ahead, n_steps, keeps_infos)), None
        assert len(collected) == n_steps
        for step, (actions, found) in enumerate(collected):
            np.testing.assert_equal(actions, actor.act(step, batch.obs, batch.masks, starts)[0])
            stepped.send(actions)
            batch = stepped.recv()
            starts = batch.terminated | batch.truncated
            np.testing.assert_equal(found._replace(infos=None), batch._replace(infos=None))
            slots = range(len(starts)) if keeps_infos else starts.nonzero()[0]
            np.testing.assert_equal(*(without_times(one.infos[i] for i in slots) for one in (found, batch)))
        np.testing.assert_equal(ahead.masks(), batch.masks)
    for backend in (ahead, stepped):
        backend.send(batch.masks.argmax(1))
    np.testing.assert_equal(ahead.recv()[:8], stepped.recv()[:8])


@pytest.mark.parametrize("case", WITH_WORKERS)
def test_a_collection_that_is_closed_early_leaves_the_backend_fit_for_a_reset(make):
    backend = make()
    expected = play(backend, 5)
    next(steps := envs.steps_in_workers(backend, 10**9))
    steps.close()
    np.testing.assert_equal(*([batch[:8] for batch in own] for own in (play(backend, 5), expected)))


@pytest.mark.parametrize("case", WITH_WORKERS)
@pytest.mark.parametrize(("quirk", "error"), [("raise", WorkerError), ("short", MaskError)])
def test_a_failure_in_a_collection_is_raised_at_its_step(make, quirk, error):
    (backend := make(quirk=quirk)).reset(SEEDS)
    next(steps := envs.steps_in_workers(backend, 9))
    with pytest.raises(error, match=r"the simulator broke|expected 5 flags"):
        next(steps)


@pytest.mark.parametrize("case", OF_OUR_ENV)
class TestWithADifficultEnv:
    def test_an_exception_arrives_with_its_traceback(self, make):
        with pytest.raises(WorkerError, match=r'(?s)failed in step.*envs.py", line.*the simulator broke'):
            play(make(quirk="raise"))

    def test_a_mask_that_does_not_fit_is_named_with_its_source_and_step(self, make):
        with pytest.raises(MaskError, match=r"env 0, step 2.* info:action_mask .*expected 5 flags"):
            play(make(quirk="short"))

    def test_an_empty_mask_follows_on_empty_mask(self, make):
        with pytest.raises(MaskError, match=r"is all false.*on_empty_mask"):
            play(make(quirk="empty"))
        assert play(make("allow_all", quirk="empty", strict=False), 2)[-1].masks.all()
        last = play(make("end_episode", quirk="empty"), 2)[-1]
        assert last.terminated.all()
        assert (last.infos[0]["episode"]["l"], last.masks.any(1).all()) == (2, True)

    def test_sources_that_disagree_are_refused(self, make):
        with pytest.raises(MaskError, match=r"info:action_mask .*but info:legal_action_mask gave"):
            make(quirk="conflict").reset()

    def test_a_format_is_settled_by_playing_or_refused_until_it_is_named(self, make):
        backend = make(quirk="two doors")
        assert backend.reset().masks.all()
        assert (backend.mask_options.label, backend.mask_options.format) == ("info:valid_actions", "indices")
        with pytest.raises(MaskError, match="set action_mask_format"):
            make(quirk="two doors, always open").reset()
        assert make(mask_format="flags", quirk="two doors, always open").reset().masks[0].tolist() == [0, 1]


@pytest.mark.parametrize("case", ["dummy", "native, next step", "parallel on dummy", "aec on dummy"])
@pytest.mark.parametrize(
    ("quirk", "said"),
    [("nan", "with NaN in it"), ("raise", "the simulator broke"), ("short", "expected 5 flags")],
)
def test_the_probe_names_a_fault_of_any_kind_of_env(case, quirk, said):
    assert said in text_of(check(flags_of(case, quirk)).problems)


def flags_of(case, quirk):
    vec_env, env, _, own = CASES[case]
    kwargs = [f"{key}:{value}" for key, value in (own | {"quirk": quirk}).items()]
    return ["--algo", "ppo_mask", "--env", env, "--vec-env", vec_env, "--env-kwargs", *kwargs]


@pytest.mark.parametrize("case", ["dummy", "native, next step", "parallel on dummy", "aec on dummy"])
@pytest.mark.slow
def test_the_format_that_the_probe_settles_holds_in_training_and_enjoy(case, tmp_path, capsys):
    flags = flags_of(case, "two doors")
    folder = finish(flags, "-n 64 --eval-freq -1 -params n_envs:2", SMALL, "-f", tmp_path)
    record = record_of(folder.path)
    assert (record["plan"]["action_mask_format"], record["legal_share"] > 0.5) == ("indices", True)
    assert "Illegal actions: 0" in enjoy(capsys, flags[:4], "--no-render --stochastic -n 20 -f", tmp_path)


@pytest.mark.parametrize("case", ["parallel on dummy", "aec on dummy"])
@pytest.mark.slow
def test_a_format_that_shows_late_is_no_fault_of_a_game_under_any_algorithm(case, tmp_path):
    assert not check(flags_of(case, "two doors"), "-params n_envs:2").plan.repairs
    flags = flags_of(case, "two doors"), "strict:False --algo ppo -n 64 --eval-freq -1 -params", SMALL
    assert record_of(finish(*flags, "-f", tmp_path).path)["status"] == "finished"


def test_opponents_are_refused_a_mask_whose_format_never_shows():
    flags = flags_of("aec on dummy", "two doors, always open")
    assert "set action_mask_format" in text_of(check(flags, "strict:False --algo ppo").problems)


@pytest.mark.parametrize(
    ("trained", "played"), [("two doors", "two doors, always open"), ("none", "second source")]
)
def test_enjoy_reads_the_mask_as_the_run_did(trained, played, tmp_path, capsys):
    finish(flags_of("dummy", trained), "-n 32 --eval-freq -1 -params n_envs:1", SMALL, "-f", tmp_path)
    flags = [word for word in flags_of("dummy", played) if word not in ("--vec-env", "dummy")]
    assert "Illegal actions: 0" in enjoy(capsys, flags, "--no-render --stochastic -n 20 -f", tmp_path)


def test_a_mask_that_raises_is_not_blamed_on_the_step():
    venv = MaskedDummyVecEnv([toys.Doors], action_mask=lambda env: env.written() if env.steps < 2 else 1 / 0)
    venv.step(venv.action_masks().argmax(1))
    with pytest.raises(WorkerError, match="env 0 failed in its mask: ZeroDivisionError"):
        venv.step(venv.action_masks().argmax(1))
    venv.close()
    assert venv.envs[0].steps == 2
