import os
import re
import sys

import gymnasium as gym
import pytest
import torch
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from stable_baselines3.common import callbacks as sb3
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecEnvWrapper

import vecmask
from tests import toys
from tests.helpers import SMALL, record_of, run, train
from tests.preflight.dry_runs import plan_of, refusal_of, refusal_of_call, said_in
from vecmask.preflight import model_check

DOORS = {"algo": "ppo_mask", "env": "tests.toys:Doors"}
CART_POLE = {"algo": "ppo", "env": "CartPole-v1"}
STOCK = "stable_baselines3.common.callbacks"
NORM = torch.nn.BatchNorm1d(4)
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX limits and sockets")


class BreaksInStep(VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        return self.venv.step_wait()[:3]


class BreaksInUpdate(FlattenExtractor):
    def forward(self, obs):
        assert not self.training, "no update works"
        return obs


class Shared(FlattenExtractor):
    def __init__(self, space):
        super().__init__(space)
        self.norm = NORM

    def forward(self, obs):
        return self.norm(obs)


class NeedsChange(FlattenExtractor):
    def forward(self, obs):
        assert not self.training or obs.std(0).any(), "a real env moves"
        return obs


class NeedsMany(ReplayBuffer):
    def sample(self, *args, **kwargs):
        assert self.size() >= 100
        return super().sample(*args, **kwargs)


class Counting(sb3.EvalCallback):
    def _on_step(self):
        return super()._on_step()


class Evaluating(sb3.EvalCallback):
    def _on_step(self):
        self.last_mean_reward = vecmask.evaluate(self.model, toys.Doors(), 1).mean_reward
        return True


class Unmasked(sb3.BaseCallback):
    def _on_step(self):
        return evaluate_policy(self.model, toys.Doors())[0] < 9


class ReadsItsParent(sb3.BaseCallback):
    def _on_step(self):
        return self.parent.best_mean_reward < 9


class FindsItsParent(sb3.StopTrainingOnRewardThreshold):
    def _init_callback(self):
        self.parent = self.locals.get("evaluation")

    def _on_step(self):
        return self.parent is None or self.parent.best_mean_reward > 9 or super()._on_step()


@pytest.fixture
def short(tmp_path):
    """The keywords of a short run, with these objects among its settings."""

    def keywords(flags, **objects):
        params = {"n_steps": 32, "batch_size": 32, "n_epochs": 1, **flags.get("params", {}), **objects}
        usual = {"n_timesteps": 32, "eval_freq": -1, "vec_env": "dummy", "log_folder": tmp_path / "logs"}
        return usual | flags | {"params": params}

    return keywords


def extractor(cls):
    return f"policy_kwargs:dict(features_extractor_class={__name__}.{cls.__name__})"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "key", "said"),
    [
        (f"-params vec_env_wrapper:{__name__}.BreaksInStep", "vec_env_wrapper", "expected 4"),
        (f"-params {extractor(BreaksInUpdate)}", "policy_kwargs", "no update works"),
        (f"--algo dqn -params {extractor(BreaksInUpdate)}", "policy_kwargs", "no update works"),
    ],
)
def test_a_failure_in_the_first_steps_or_update_is_refused(words, key, said):
    problem = refusal_of(words)
    assert (problem.code, problem.where) == ("cannot-learn", "-params")
    assert said in problem.what
    assert (f"({__file__}:" in problem.what) == (key == "policy_kwargs")  # The wrapper's caller raises.
    assert key in problem.fix


@pytest.mark.parametrize(
    ("settings", "where", "fix"),
    [
        ("", "--algo ppo", "This is a fault in vecmask, at preflight/model_check.py:"),
        ("policy_kwargs:dict(net_arch=[8])", "-params", "Check policy_kwargs, or else report it"),
    ],
)
def test_a_failure_of_our_own_code_is_not_blamed_on_the_policys_name(settings, where, fix, monkeypatch):
    monkeypatch.setattr(model_check, "ConstantSchedule", None)
    problem = refusal_of("-params policy:MlpPolicy", settings)
    assert (problem.code, problem.where) == ("cannot-learn", where)
    assert problem.fix.startswith(fix)


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [f"-params {extractor(NeedsChange)}", f"--algo dqn -params replay_buffer_class:{__name__}.NeedsMany"],
)
def test_what_needs_real_or_many_steps_is_not_refused(words):
    assert plan_of(words)["warnings"] == []


@pytest.mark.slow
def test_the_check_leaves_a_module_of_the_users_as_it_was():
    before = {name: value.clone() for name, value in NORM.state_dict().items()}
    assert plan_of("-params", extractor(Shared))
    torch.testing.assert_close(dict(NORM.state_dict()), before, rtol=0, atol=0)
    assert NORM.weight.grad is None


def test_the_check_writes_no_file_of_a_wrapper(short, tmp_path):
    wrapper = {"stable_baselines3.common.vec_env.VecMonitor": {"filename": str(tmp_path / "out")}}
    assert vecmask.train(**short(CART_POLE, vec_env_wrapper=[wrapper]), dry_run=True)["ok"]
    assert not list(tmp_path.glob("out*"))


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_the_check_changes_no_result(algo, tmp_path, monkeypatch):
    def weights():
        settings = SMALL if algo == "ppo" else "learning_starts:8 train_freq:8 gradient_steps:2"
        words = f"--algo {algo} -n 32 --seed 3 --eval-freq -1 -params normalize:True n_envs:1", settings
        return vecmask.load(train(*words, "-f", tmp_path).folder.path).model.policy.state_dict()

    checked = weights()
    monkeypatch.setattr(model_check, "_learn", lambda model, config: None)
    torch.testing.assert_close(checked, weights(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("flags", "make", "code", "value"),
    [
        (DOORS, lambda: sb3.EvalCallback(toys.Doors()), "unmasked-evaluation", "EvalCallback"),
        (
            DOORS,
            lambda: sb3.EveryNTimesteps(4, sb3.CallbackList([Counting(toys.Doors())])),
            "unmasked-evaluation",
            "Counting",
        ),
        (
            DOORS | {"learner": "stock"},
            lambda: {Counting: {"eval_env": None}},
            "unmasked-evaluation",
            "MaskableEvalCallback",
        ),
        (DOORS, lambda: MaskableEvalCallback(toys.Doors("info")), "no-mask", "vecmask.MaskedDummyVecEnv"),
        (
            CART_POLE | {"params": {"normalize": True}},
            lambda: sb3.EvalCallback(gym.make("CartPole-v1")),
            "callback-misfit",
            "normalisation",
        ),
        (
            CART_POLE,
            lambda: {f"{STOCK}.EvalCallback": {"eval_env": "CartPole-v1"}},
            "cannot-build",
            ".py config",
        ),
        (
            CART_POLE,
            lambda: {f"{STOCK}.StopTrainingOnRewardThreshold": {"reward_threshold": 1}},
            "needs-evaluation",
            "--eval-freq",
        ),
        (
            CART_POLE,
            lambda: sb3.EveryNTimesteps(4, sb3.StopTrainingOnNoModelImprovement(1)),
            "needs-evaluation",
            "callback_after_eval",
        ),
        (
            CART_POLE,
            lambda: {f"{STOCK}.StopTrainingOnMaxEpisodes": {"max_episodes": "ten"}},
            "cannot-learn",
            "Check callback",
        ),
    ],
)
def test_a_callback_that_cannot_work_is_refused(short, flags, make, code, value):
    problem = refusal_of_call(**short(flags, callback=[make()]))
    assert problem.code == code
    assert value in str(problem)


@pytest.mark.parametrize(
    ("cls", "code", "value"),
    [
        (Unmasked, "unmasked-evaluation", "vecmask.evaluate"),
        (ReadsItsParent, "needs-evaluation", "ReadsItsParent"),
    ],
)
def test_a_callback_of_the_users_that_seems_wrong_is_warned_of(short, cls, code, value):
    (warning,) = vecmask.train(**short(DOORS, callback=[cls]), dry_run=True)["warnings"]
    assert warning["code"] == code
    assert value in said_in(warning)


@pytest.mark.slow
def test_a_callback_that_finds_its_own_parent_gets_no_remark(short):
    callback = sb3.EveryNTimesteps(4, FindsItsParent(1))
    assert vecmask.train(**short(DOORS, callback=[callback]), dry_run=True)["warnings"] == []


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["ppo_mask", "ppo"])
def test_the_advice_on_evaluation_callbacks_works(short, algo):
    stop = sb3.StopTrainingOnRewardThreshold(-1)
    venv = vecmask.MaskedDummyVecEnv([lambda: toys.Doors("info", strict=algo == "ppo_mask")])
    cls = MaskableEvalCallback if algo == "ppo_mask" else sb3.EvalCallback
    callback = cls(venv, callback_after_eval=stop, eval_freq=8, warn=False)
    flags = DOORS | {"algo": algo, "env_kwargs": {"strict": False}}
    trained = vecmask.train(**short(flags, callback=[callback]))
    assert (trained.status, callback.n_calls, stop.n_calls) == ("finished", 8, 1)


@pytest.mark.slow
def test_a_subclass_that_evaluates_with_masks_trains(short):
    callback = Evaluating(toys.Doors())
    assert vecmask.train(**short(DOORS, callback=[callback]), strict=True).status == "finished"
    assert callback.last_mean_reward >= 0


@pytest.mark.slow
def test_the_zoos_callbacks_are_told_what_they_need(tmp_path):
    names = [f"rl_zoo3.callbacks.{name}Callback" for name in ("RawStatistics", "ParallelTrain")]
    words = "-m vecmask train --eval-freq -1 -n 3 -params", [f"callback:{names}"]
    refused = run(*words, cwd=tmp_path)
    assert re.search("Pass -tb.*use sac", refused.stdout + refused.stderr, re.DOTALL)
    run(*words, "learning_starts:0 --algo sac --env Pendulum-v1 -tb tb", cwd=tmp_path)
    assert record_of(tmp_path / "logs/sac/Pendulum-v1_1")["status"] == "finished"


def under_limit(limit, *words, cwd):
    (cwd / "limited.py").write_text(
        "import resource, vecmask.cli\n"
        f"resource.setrlimit(resource.RLIMIT_NOFILE, ({limit}, {limit}))\n"
        "if __name__ == '__main__':\n"
        "    vecmask.cli.main('train')\n"
    )
    return run("limited.py --eval-freq -1", *words, cwd=cwd, fresh=False)


@posix
@pytest.mark.slow
def test_more_envs_than_open_files_train_and_log_their_episodes(tmp_path):
    result = under_limit(
        256, "-n 6000 -params n_envs:300 n_steps:40 batch_size:12000 n_epochs:1", cwd=tmp_path
    )
    assert result.returncode == 0, result.stderr
    rows = [len(file.read_text().splitlines()) for file in tmp_path.glob("logs/*/*/*.monitor.csv")]
    assert len(rows) == 300
    assert sum(count > 2 for count in rows) > 200


@posix
@pytest.mark.slow
def test_more_workers_than_open_files_are_refused_with_a_limit_that_works(tmp_path):
    words = "-n 32 --n-workers 12 -params n_envs:12 n_steps:4 batch_size:48 n_epochs:1"
    refused = under_limit(60, words, cwd=tmp_path)
    under_limit(re.search(r"ulimit -n (\d+)", refused.stdout + refused.stderr)[1], words, cwd=tmp_path)
    assert record_of(tmp_path / "logs/ppo/CartPole-v1_1")["status"] == "finished"


@posix
@pytest.mark.slow
def test_workers_start_under_a_tmpdir_too_long_for_a_socket(tmp_path):
    folder = tmp_path / ("t" * 83)
    folder.mkdir()
    words = "-m vecmask train -n 64 --eval-freq -1 --n-workers 1 -params n_envs:2", SMALL
    result = run(*words, cwd=tmp_path, fresh=True, env=os.environ | {"TMPDIR": str(folder)})
    record = record_of(tmp_path / "logs/ppo/CartPole-v1_1")
    assert (record["status"], record["plan"]["n_workers"]) == ("finished", 1), result.stderr
