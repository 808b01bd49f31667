import json
import re

import numpy as np
import pytest
from scipy import stats

from tests.helpers import command, record_of, run
from tests.tuning.studies import conf, in_a_thread, problems_of, refusal_of
from vecmask import list_runs

QUEUE = "tests.evaluation.envs:Queue"


@pytest.mark.parametrize(
    ("words", "code", "named"),
    [
        ("--grid gamma:0.9", "invalid-value", "gamma: 0.9"),
        ("--grid gamma:[0.9,9e-1]", "given-twice", "gamma"),
        ("--grid seed:[1,2]", "unknown-setting", "--seeds"),
        ("--grid eval_seed:[1,2]", "not-searchable", "eval_seed"),
        ("--grid gamma:[0.9] -params gamma:0.8", "given-twice", "-params"),
        ("--grid env_kwargs.n:[3] --env-kwargs n:4", "given-twice", "--env-kwargs"),
        ("--grid net_arch:[[4]] -params policy_kwargs:dict(net_arch=[8])", "given-twice", "-params"),
        ("--grid net_arch:[[4],[8]] policy_kwargs.net_arch:[[2]]", "given-twice", "policy_kwargs.net_arch"),
        ("--grid env_kwargs:[dict(n=3),dict(n=4)] env_kwargs.n:[5]", "given-twice", "env_kwargs.n"),
        ("--grid gama:[0.9,0.8]", "unknown-setting", "gamma?"),
        ("--grid gamma:[0.9,2]", "invalid-value", "with gamma 2: gamma: 2"),
        ("--grid gamma:[0.9] -optimize", "conflict", "-optimize"),
        ("--grid gamma:[0.9] --resume --exp-id 1", "conflict", "--name"),
    ],
)
def test_a_grid_that_cannot_run_is_refused_once(words, code, named, tmp_path):
    problems = problems_of(conf(tmp_path, {}, QUEUE), "--rollouts none", words)  # That spares the probe.
    assert len([problem for problem in problems if problem.code == code and named in str(problem)]) == 1, (
        problems
    )


@pytest.mark.slow
def test_every_combination_is_probed_before_the_first_starts(tmp_path):
    grid = "--grid env_kwargs.n:[3,'x'] net_arch:[[4],[8,8]] --json"
    done = run("train.py", conf(tmp_path, {}, QUEUE, env_kwargs={"reward_sign": -1}), grid)
    report = json.loads(done.stdout)
    assert (done.returncode, [one["ok"] for one in report["grid"]]) == (2, [True, True, False, False])
    assert report["problems"][0]["what"].startswith("with env_kwargs.n x, policy_kwargs.net_arch [4]: ")
    assert report["grid"][1]["hyperparams"]["env_kwargs"] == {"reward_sign": -1, "n": 3}
    assert report["grid"][1]["hyperparams"]["policy_kwargs"] == {"net_arch": [8, 8]}
    assert not (tmp_path / "logs").exists()


@pytest.mark.slow
@in_a_thread
def test_a_grid_is_ranked_by_the_objective_and_is_resumed_run_by_run(tmp_path, capsys):
    scoring = {"objective": "min flow", "baselines": ["tests.evaluation.envs.shortest"], "n_envs": 1}
    flags = (
        conf(tmp_path, {}, QUEUE, final_episodes=8, **scoring),
        "--eval-episodes 4 --seeds 1 2 --name sizes --resume",
    )
    code, said = command(capsys, "train", *flags, "--grid env_kwargs.n:[6,3]")
    runs = {(one.config["env_kwargs"]["n"], one.seed): one for one in list_runs(tmp_path)}
    assert (code, sorted(runs)) == (0, [(3, 1), (3, 2), (6, 1), (6, 2)])
    assert "ranked apart" in said
    for n in (3, 6):
        scores = [runs[n, seed].score for seed in (1, 2)]
        margin = stats.t.ppf(0.975, 1) * stats.sem(scores)
        mean = np.mean(scores)
        assert re.search(rf"1 +env_kwargs.n {n} +{mean:.2f} \[{mean - margin:.2f}, .* 2 of 2", said)
    rule = {key: one.held_out["tests.evaluation.envs.shortest"]["flow"].value for key, one in runs.items()}
    assert rule[3, 1] == rule[3, 2] < rule[6, 1] == rule[6, 2]

    record = runs[3, 2].path / "run.json"
    record.write_text(record.read_text().replace('"finished"', '"interrupted"'))
    problem = refusal_of(capsys, *flags, "--grid env_kwargs.n:[6,3] -params gamma:0.5")
    assert (problem.code, "gamma is 0.5" in problem.what) == ("setting-changed", True)
    code, said = command(capsys, "train", *flags, "--grid env_kwargs.n:[3,4]")
    assert re.findall(r"(?m)^(env_kwargs.*) finished", said) == [
        f"env_kwargs.n {n}, seed {seed}" for n, seed in ((4, 1), (3, 2), (4, 2))
    ]
    assert [one.status for one in list_runs(tmp_path)] == ["finished"] * 6

    code, said = command(capsys, "train", *flags, "--grid env_kwargs.n:[3] -n 512")
    assert [record_of(runs[3, seed])["num_timesteps"] for seed in (1, 2)] == [512, 512]
