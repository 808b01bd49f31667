import pytest

from tests.helpers import SMALL, check, finish, record_of, text_of

HER = "--algo sac --env Reach-v0 --gym-packages tests.toys -params replay_buffer_class:HerReplayBuffer"


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (
            "--algo ppo_mask --env Taxi-v4",
            {"vec_env": "subproc", "action_mask": "info:action_mask", "learner": "fused"},
        ),
        ("--algo ppo_mask --env Taxi-v4 -params n_envs:1", {"vec_env": "dummy", "n_workers": 0}),
        ("--algo ppo_mask --env Taxi-v4 --learner stock --n-workers 3", {"learner": "stock", "n_workers": 3}),
        ("--algo ppo_mask --env tests.toys:pictures", {"policy": "CnnPolicy", "learner": "torch"}),
        ("--algo ppo_mask --env tests.toys:Doors --env-kwargs publish:obs", {"policy": "MultiInputPolicy"}),
        ("--algo ppo_lstm --env tests.toys:Noise", {"policy": "MlpLstmPolicy"}),
        ("--algo ppo --env CartPole-v1", {"vec_env": "dummy", "n_envs": 8, "action_mask": "none"}),
        ("--algo dqn --env CartPole-v1 --vec-env subproc", {"vec_env": "subproc", "n_workers": 1}),
        ("--env Taxi-v4 -params action_mask:none", {"action_mask": "none"}),
        ("--env tests.toys:Remote --vec-env dummy -params n_envs:3", {"vec_env": "dummy"}),
    ],
)
def test_a_sound_config_gets_its_plan_and_no_remark(words, expected):
    report = check(words, "--strict")
    assert report.problems == []
    assert expected.items() <= report.plan.as_json().items()


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--env Taxi-v4", "--algo ppo_mask would use it"),
        ("--algo sac --env Pendulum-v1 -params n_envs:4", "gradient_steps:4 restores"),
        ("--algo dqn --env CartPole-v1 -params n_envs:2", "gradient_steps:256 restores"),
        ("-params n_envs:1 n_steps:65 batch_size:64", "minibatch of 1"),
        ("--env tests.toys:Broken --env-kwargs way:seed", "ignores its seed"),
        ("--env tests.toys:Broken --env-kwargs way:bounds", "outside its bounds [-1, 1]"),
    ],
)
def test_a_doubtful_config_runs_with_a_warning(words, said):
    warnings = check(words).plan.warnings
    assert len(warnings) == 1
    assert said in text_of(warnings)


@pytest.mark.parametrize(
    ("env", "said"), [("Emulator", "multiple emulator"), ("SharedCounter", "share"), ("Remote", "waits")]
)
def test_some_envs_get_a_worker_each_in_evaluation_too(env, said, tmp_path):
    algo = "ppo_mask" if env == "Emulator" else "ppo"
    options = f"-n 96 --eval-freq 96 --n-eval-envs 3 --eval-episodes 3 -params n_envs:3 {SMALL}"
    folder = finish(f"--algo {algo} --env tests.toys:{env} {options} -f", tmp_path)
    plan = record_of(folder.path)["plan"]
    assert (plan["vec_env"], plan["n_workers"]) == ("subproc", 3)
    assert said in plan["repairs"][0]["what"]
    assert folder.best_model.exists()


@pytest.mark.slow
def test_her_with_several_envs_waits_for_an_episode(tmp_path):
    folder = finish(
        HER, "n_envs:4 gradient_steps:4 batch_size:8 policy_kwargs:dict(net_arch=[8]) -n 200 -f", tmp_path
    )
    record = record_of(folder.path)
    assert (record["config"]["learning_starts"], record["num_timesteps"]) == (160, 200)
    assert "Raised to 160" in record["plan"]["repairs"][0]["fix"]


def test_a_dropped_option_is_removed_only_if_it_is_the_present_behaviour():
    plan = check(HER, "replay_buffer_kwargs:dict(online_sampling=True,n_sampled_goal=2)").plan
    assert plan.config.get("replay_buffer_kwargs") == {"n_sampled_goal": 2}
    assert "online_sampling" in text_of(plan.repairs)
    assert "online only" in text_of(check(HER, "replay_buffer_kwargs:dict(online_sampling=False)").problems)


def test_normalize_leaves_out_what_it_cannot_scale():
    assert check("--env FrozenLake-v1 -params normalize:True").plan.config.get("normalize") == {
        "norm_obs": False
    }
    plan = check(
        "--algo ppo_mask --env tests.toys:Doors --env-kwargs publish:obs -params normalize:True"
    ).plan
    assert plan.config.get("normalize") == {"norm_obs_keys": ["state"]}


def test_a_buffer_that_the_run_will_not_fill_is_no_problem():
    assert 1000 < check("--algo dqn -n 1000 -params buffer_size:1e12").plan.config.get("buffer_size") < 2000


def test_the_probe_takes_at_most_200_steps():
    assert check("--algo ppo_mask --env tests.toys:Faulty --env-kwargs fault:SIGKILL at:201").problems == []
    assert check("--algo ppo_mask --env tests.toys:Faulty --env-kwargs fault:SIGKILL at:20").problems


@pytest.mark.parametrize(
    ("env", "said"),
    [("SharedCounter", "share their state"), ("Broken --env-kwargs way:drift", "ignores its seed")],
)
def test_an_action_wrapper_hides_no_fault_from_the_probe(env, said):
    plan = check(f"--env tests.toys:{env} -params n_envs:2 env_wrapper:tests.toys.Mirrored").plan
    assert said in text_of(plan.repairs + plan.warnings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variable", "flags", "threads"), [("", "", 8), ("3", "", 3), ("1,4", "", 1), ("1", "--num-threads 2", 2)]
)
def test_the_plan_keeps_to_omp_num_threads_unless_the_flag_is_given(variable, flags, threads, monkeypatch):
    for module in ("algos.cpu", "backends.cores"):
        monkeypatch.setattr(f"vecmask.{module}.usable_cores", lambda: 16)
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    wide = "-params n_envs:1 n_steps:8192 batch_size:8192 policy_kwargs:dict(net_arch=[128,128])"
    assert check("--algo ppo --env CartPole-v1", flags, wide).plan.threads == threads
