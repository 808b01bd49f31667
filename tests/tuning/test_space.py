import optuna
import pytest
from rl_zoo3.hyperparams_opt import HYPERPARAMS_SAMPLER

from tests.helpers import check
from tests.tuning.studies import conf
from vecmask.config.algorithms import ALGORITHMS
from vecmask.config.references import Ref
from vecmask.preflight.stages import preflight
from vecmask.tuning.space import sample, settings_of


def draw(config, seed=0):
    trial = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed)).ask()
    return sample(trial, config), trial.params


@pytest.mark.parametrize("algo", ALGORITHMS)
@pytest.mark.slow
def test_every_algorithm_has_a_space_whose_samples_pass_preflight(algo):
    env = (
        "Taxi-v4"
        if ALGORITHMS[algo].masks
        else "Pendulum-v1"
        if "Box" in ALGORITHMS[algo].actions
        else "CartPole-v1"
    )
    report = check(f"--algo {algo} --env {env} -n 1000")
    for seed in range(3):
        settings, params = draw(report.looked_up, seed)
        assert "learning_rate" in settings
        assert len(params) >= 4
        assert not preflight(report.looked_up.with_paths(settings, "trial"), facts=report.facts).problems


@pytest.mark.slow
def test_a_pinned_value_is_not_searched_and_what_follows_from_it_is_worked_out():
    config = check(
        "--algo dqn --env CartPole-v1 -params gamma:0.5 train_freq:6 policy_kwargs:dict(net_arch=[7])"
    ).looked_up
    settings, params = draw(config)
    assert not {"one_minus_gamma", "train_freq", "net_arch"} & set(params)
    merged = config.with_paths(settings, "trial").hyperparams
    assert (merged["gamma"], merged["train_freq"], merged["policy_kwargs"]) == (0.5, 6, {"net_arch": [7]})
    assert merged["gradient_steps"] == 6 // params["subsample_steps"]


def test_sampled_policy_settings_merge_with_the_entrys(tmp_path):
    path = tmp_path / "my.yml"
    path.write_text(
        "CartPole-v1:\n  n_timesteps: 100\n  policy_kwargs: dict(ortho_init=False, net_arch=[3])\n  search:\n"
        "    net_arch: [[8], [8, 8]]\n    activation_fn: [nn.ELU]\n    gamma: keep\n"
        "    n_epochs: {low: 2, high: 4}\n    vf_coef: {low: 0, high: 1}\n"
    )
    config = check("--algo ppo -conf", path).looked_up
    settings, params = draw(config)
    policy = config.with_paths(settings, "trial").params.policy_kwargs
    assert policy.pop("net_arch") in ([8], [8, 8])
    assert policy == {"ortho_init": False, "activation_fn": Ref("torch.nn.ELU")}
    assert "gamma" not in settings
    assert "n_steps_pow" in params
    assert settings["n_epochs"] in (2, 3, 4)
    assert 0 < settings["vf_coef"] < 1


@pytest.mark.parametrize(
    ("search", "code", "named"),
    [
        ({"learning_rat": [1]}, "unknown-setting", "learning_rate?"),
        ({"gamma": {"low": 0.5, "high": 2}}, "invalid-value", "gamma: 2.0"),
        ({"gamma": {"low": 0.9, "high": 0.5}}, "not-searchable", "above its high"),
        ({"ent_coef": {"low": 0, "high": 1, "log": True}}, "not-searchable", "above 0"),
        ({"gamma": {"lwo": 0.1, "high": 1}}, "not-searchable", "list of choices"),
        ({"n_steps": []}, "not-searchable", "n_steps"),
        ({"policy_kwargs.net_arc": "keep"}, "unknown-setting", "net_arch?"),
        ({"n_timesteps": [1, 2]}, "not-searchable", "n_timesteps"),
    ],
)
def test_a_wrong_search_block_is_refused_with_its_place(tmp_path, search, code, named):
    (problem,) = check(conf(tmp_path, search)).problems
    assert (problem.code, named in str(problem), "tune.yml:" in problem.where) == (code, True, True), problem


@pytest.mark.slow
def test_a_trial_of_the_zoos_gives_the_settings_that_the_zoo_ran():
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(1))
    theirs = HYPERPARAMS_SAMPLER["td3"](trial := study.ask(), 1, 1, {"using_her_replay_buffer": False})
    ours = settings_of(study.tell(trial, 0), check("--algo td3 --env Pendulum-v1").looked_up)
    for key in ("gamma", "batch_size", "gradient_steps", "tau"):
        assert ours[key] == theirs[key]
    assert ours["policy_kwargs.net_arch"] == theirs["policy_kwargs"]["net_arch"]
    assert ours["noise_std"] == trial.params["noise_std"]
