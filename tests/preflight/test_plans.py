import pytest

from tests.helpers import SMALL, check, finish, record_of
from tests.preflight.dry_runs import codes_of, dry_run, plan_of, refusal_of, said_in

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
@pytest.mark.slow
def test_a_sound_config_gets_its_plan_and_no_remark(words, expected):
    assert expected.items() <= plan_of(words, "--strict").items()


@pytest.mark.parametrize(
    ("words", "code", "value"),
    [
        ("--env Taxi-v4", "mask-ignored", "--algo ppo_mask"),
        ("--algo sac --env Pendulum-v1 -params n_envs:4", "fewer-updates", "gradient_steps:4 "),
        ("--algo dqn --env CartPole-v1 -params n_envs:2", "fewer-updates", "gradient_steps:256 "),
        ("-params n_envs:1 n_steps:65 batch_size:64", "uneven-minibatch", "minibatch of 1"),
        ("--env tests.toys:Broken --env-kwargs way:seed", "seed-ignored", "tests.toys:Broken"),
        ("--env tests.toys:Broken --env-kwargs way:bounds", "out-of-bounds", "[-1, 1]"),
    ],
)
@pytest.mark.slow
def test_a_doubtful_config_runs_with_a_warning(words, code, value):
    (warning,) = plan_of(words)["warnings"]
    assert warning["code"] == code
    assert value in said_in(warning)


@pytest.mark.slow
def test_each_agent_of_a_parallel_env_counts_as_a_row_of_the_rollout():
    pytest.importorskip("mpe2")
    three_agents = "--env mpe2.simple_spread_v4:parallel_env --eval-freq -1 -params n_envs:1"
    assert plan_of(three_agents, "n_steps:4 batch_size:3")["warnings"] == []
    (warning,) = plan_of(three_agents, "n_steps:4 batch_size:8")["warnings"]
    assert warning["code"] == "uneven-minibatch"
    assert "rollout of 12" in warning["what"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "cause"), [("Emulator", "multiple emulator"), ("SharedCounter", "share"), ("Remote", "waits")]
)
def test_some_envs_get_a_worker_each_in_evaluation_too(env, cause, tmp_path):
    algo = "ppo_mask" if env == "Emulator" else "ppo"
    options = (
        f"-n 96 --eval-freq 96 --n-eval-envs 3 --eval-episodes 3 -params n_envs:3 final_episodes:3 {SMALL}"
    )
    folder = finish(f"--algo {algo} --env tests.toys:{env} {options} -f", tmp_path)
    plan = record_of(folder.path)["plan"]
    assert (plan["vec_env"], plan["n_workers"]) == ("subproc", 3)
    assert codes_of(plan["repairs"]) == ["worker-per-env"]
    assert cause in plan["repairs"][0]["what"]
    assert folder.best_model.exists()


@pytest.mark.parametrize(("env", "repairs"), [("SharedClock", ["worker-per-env"]), ("OwnClock", [])])
def test_shared_state_is_found_where_no_episode_repeats(env, repairs):
    plan = plan_of(f"--algo ppo --env tests.toys:{env} -params n_envs:3")
    assert codes_of(plan["repairs"]) == repairs


@pytest.mark.slow
def test_an_env_that_remembers_its_own_episodes_is_not_said_to_share_them():
    pytest.importorskip("Box2D")
    plan = plan_of("--algo ppo --env BipedalWalkerHardcore-v3")
    assert (plan["vec_env"], plan["repairs"]) == ("dummy", [])


@pytest.mark.slow
def test_her_with_several_envs_waits_for_an_episode(tmp_path):
    settings = "n_envs:4 gradient_steps:4 batch_size:8 policy_kwargs:dict(net_arch=[8]) final_episodes:2"
    record = record_of(finish(HER, settings, "-n 200 -f", tmp_path).path)
    assert (record["config"]["learning_starts"], record["num_timesteps"]) == (160, 200)
    (repair,) = record["plan"]["repairs"]
    assert (repair["code"], "160" in repair["fix"]) == ("her-starts-early", True)


@pytest.mark.slow
def test_a_dropped_option_is_removed_only_if_it_is_the_present_behaviour():
    result = dry_run(HER, "replay_buffer_kwargs:dict(online_sampling=True,n_sampled_goal=2)")
    assert result["plan"]
    assert result["hyperparams"]["replay_buffer_kwargs"] == {"n_sampled_goal": 2}
    (repair,) = result["repairs"]
    assert (repair["code"], "online_sampling" in repair["what"]) == ("outdated-setting", True)
    problem = refusal_of(HER, "replay_buffer_kwargs:dict(online_sampling=False)")
    assert (problem.code, "online_sampling" in problem.what) == ("outdated-setting", True)


@pytest.mark.parametrize(
    ("words", "repaired"),
    [
        ("--env FrozenLake-v1", {"norm_obs": False}),
        ("--algo ppo_mask --env tests.toys:Doors --env-kwargs publish:obs", {"norm_obs_keys": ["state"]}),
    ],
)
def test_normalize_leaves_out_what_it_cannot_scale(words, repaired):
    result = dry_run(words, "-params normalize:True")
    assert codes_of(result["plan"]["repairs"]) == ["cannot-normalize"]
    assert result["hyperparams"]["normalize"] == repaired


def test_a_buffer_that_the_run_will_not_fill_is_no_problem():
    result = dry_run("--algo dqn -n 1000 -params buffer_size:1e12")
    assert codes_of(result["plan"]["repairs"]) == ["buffer-lowered"]
    assert 1000 < result["hyperparams"]["buffer_size"] < 2000


@pytest.mark.slow
def test_the_probe_takes_at_most_220_steps_of_short_episodes():
    killed = "--algo ppo_mask --env tests.toys:Faulty --env-kwargs fault:SIGKILL"
    assert plan_of(killed, "at:221")["repairs"] == []
    assert refusal_of(killed, "at:20").code == "env-died"


@pytest.mark.parametrize(
    ("env", "code", "cause"),
    [("SharedCounter", "worker-per-env", "share"), ("Broken --env-kwargs way:drift", "seed-ignored", "seed")],
)
@pytest.mark.slow
def test_an_action_wrapper_hides_no_fault_from_the_probe(env, code, cause):
    plan = plan_of(f"--env tests.toys:{env} -params n_envs:2 env_wrapper:tests.toys.Mirrored")
    remarks = {remark["code"]: remark["what"] for remark in plan["repairs"] + plan["warnings"]}
    assert cause in remarks[code]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variable", "flags", "threads"), [("", "", 8), ("3", "", 3), ("1,4", "", 1), ("1", "--num-threads 2", 2)]
)
def test_the_plan_keeps_to_omp_num_threads_unless_the_flag_is_given(variable, flags, threads, monkeypatch):
    monkeypatch.setattr("vecmask.algos.internals.usable_cores", lambda: 16)
    monkeypatch.setattr("vecmask.backends.cores.usable_cores", lambda: 16)
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    wide = "-params n_envs:1 n_steps:8192 batch_size:8192 policy_kwargs:dict(net_arch=[128,128])"
    assert plan_of("--algo ppo --env CartPole-v1", flags, wide)["threads"] == threads


@pytest.mark.parametrize(
    ("kwargs", "shares_draws"), [("at:0", False), ("at:20", True), ("at:15 source:module", True)]
)
def test_a_draw_from_a_shared_generator_counts_only_in_a_step(kwargs, shares_draws):
    assert check("--env tests.preflight.envs:Draws --env-kwargs", kwargs).plan.shares_draws == shares_draws
