import csv
import json
import re

import numpy as np
import pytest
from scipy import stats

import vecmask
from tests.helpers import ROOT, SMALL, command, finish, record_of, refused, run
from tests.results.clones import clone
from vecmask import ConfigError
from vecmask.run.catalog import read_runs

pytest.importorskip("matplotlib")


def test_a_run_knows_where_its_time_went_and_how_much_was_legal(trained):
    record = record_of(trained)
    assert all(record["time"][name] > 0 for name in ("env", "policy", "update", "evaluation"))
    assert sum(record["time"].values()) <= record["seconds"]
    assert record["legal_share"] == pytest.approx(0.52, abs=0.15)


@pytest.mark.slow
def test_seeds_are_grouped_and_scored_without_unfinished_runs_and_text_stays_text(trained, tmp_path, capsys):
    logs, nasty = tmp_path / "logs", "=cmd|<script>alert(1)</script>$x^{"
    for score in (1, 2, 3, 100):
        clone(trained, logs, score)
    with (clone(trained, logs, 1000, "interrupted") / "0.monitor.csv").open("a") as file:
        file.write("12.5,")
    clone(trained, logs, 7, setting=f"gamma: '{nasty}'\n")
    clone(trained, logs, 7, format_version=99)
    files = [tmp_path / f"out.{kind}" for kind in ("html", "csv", "png")]
    code, said = command(
        capsys, "report", logs, logs / "ppo_mask", "-o", files[0], "--csv", files[1], "--png", files[2]
    )
    assert code == 0
    plain, other = csv.DictReader(files[1].read_text().splitlines())
    assert [float(plain[key]) for key in ("runs", "unfinished", "mean")] == [4, 1, 26.5]
    interval = stats.ttest_1samp([1, 2, 3, 100], 0).confidence_interval()
    assert [float(plain["mean_low"]), float(plain["mean_high"])] == pytest.approx(list(interval))
    assert (other["mean"], other["mean_low"], other["setting_gamma"]) == ("7.0", "", f"'{nasty}")
    assert re.search(r"ppo_mask +26\.50 \[-51\.48, 104\.48\] +4 last evaluations \+ 1 unfinished", said)
    assert "format_version 99" in said
    page = files[0].read_text()
    assert "&lt;script&gt;" in page
    assert "interrupted" in page
    assert not re.search(r"<script|(src|href)=.(http|//)", page)
    assert files[2].read_bytes()[1:4] == b"PNG"


@pytest.mark.slow
def test_a_run_of_the_zoos_is_read(tmp_path):
    done = run("-m rl_zoo3.train --algo a2c --env CartPole-v1 -n 800 --eval-freq 400 --seed 7 -f", tmp_path)
    assert done.returncode == 0, done.stderr
    (found,) = read_runs([tmp_path], pytest.fail)
    assert (found.algo, found.env, found.seed, found.status, found.steps) == (
        "a2c",
        "CartPole-v1",
        7,
        "finished",
        800,
    )
    assert found.score == np.load(found.path / "evaluations.npz")["results"][-1].mean()
    assert set(found.curves) == {"steps", "seconds", "evaluation"}


def table_of(capsys, logs):
    """The report's rows, and all that it printed."""
    code, said = command(capsys, "report", logs, "-o", logs / "table.csv")
    assert code == 0
    return list(csv.DictReader((logs / "table.csv").read_text().splitlines())), said


def test_a_seed_counts_once_by_its_newest_run(trained, tmp_path, capsys):
    folders = [clone(trained, tmp_path, score, seed=seed) for score, seed in ((50, 1), (4, 2), (2, 1))]
    folders[0] = folders[0].rename(folders[0].with_name("Doors_9"))
    folders[2] = folders[2].rename(folders[2].with_name("Doors_10"))
    (row,), said = table_of(capsys, tmp_path)
    assert (row["runs"], row["mean"]) == ("2", "3.0")
    assert f"{folders[0]} is not counted: {folders[2]} has the same settings and seed 1." in said


@pytest.mark.slow
def test_runs_of_a_python_config_are_grouped_by_what_its_functions_hold(tmp_path, capsys):
    for seed, rate in enumerate((0.001, 0.001, 0.002)):
        (tmp_path / "config.py").write_text(
            "def linear(start): return lambda left: left * start\n"
            f"hyperparams = {{'default': dict(n_timesteps=32, n_steps=32, learning_rate=linear({rate}))}}"
        )
        flags = f"--seed {seed} --eval-freq 32 --eval-episodes 1 -params batch_size:32 final_episodes:1"
        finish(flags, "-conf", tmp_path / "config.py", "-f", tmp_path)
    assert sorted(row["runs"] for row in table_of(capsys, tmp_path)[0]) == ["1", "2"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["run.json", "Doors/config.yml", "Doors/args.yml", "evaluations.npz", "0.monitor.csv"]
)
def test_a_missing_or_damaged_file_is_named_and_the_other_runs_are_reported(name, trained, tmp_path, capsys):
    clone(trained, tmp_path, 5)
    files = [clone(trained, tmp_path, 5) / name for _ in range(4)]
    for file in files[0].parent.glob("*.monitor.csv") if "monitor" in name else files[:1]:
        file.unlink()
    for file, data in zip(files[1:], (b"", b"\x00\xff junk\n" * 9, files[3].read_bytes()[:30]), strict=True):
        file.write_bytes(data)
    rows, said = table_of(capsys, tmp_path)
    assert [str(file) in said for file in files] == [True] * 4
    assert [row["mean"] for row in rows] == ["5.0"]


@pytest.mark.parametrize(
    "record",
    [
        {"seconds": "long"},
        {"time": {"env": None}},
        {"plan": []},
        {"seed": []},
        {"held_out": 3},
        {"diagnoses": [{}]},
    ],
)
def test_a_record_with_a_wrong_value_leaves_out_its_run_alone(record, trained, tmp_path, capsys):
    clone(trained, tmp_path, 5)
    bad = clone(trained, tmp_path, 9, **record)
    (row,), said = table_of(capsys, tmp_path)
    assert (row["mean"], str(bad / "run.json") in said) == ("5.0", True)


def test_a_folder_with_no_run_is_refused(tmp_path, capsys):
    with refused("no-run", re.escape(str(tmp_path))):
        command(capsys, "report", tmp_path, "-o", tmp_path / "out.html")


@pytest.fixture(scope="module")
def queues(tmp_path_factory):
    """Two runs by `min flow`, the second of which is paid to do badly, and one by its reward."""
    logs, envs = tmp_path_factory.mktemp("queues"), "tests.evaluation.envs"
    entry = f"n_timesteps: 3072, n_envs: 2, metrics: [flow], baselines: [random, {envs}.shortest]"
    (conf := logs / "queue.yml").write_text(f"default: {{{entry}, learning_rate: 0.01}}")
    job = f"--algo ppo_mask --env {envs}:Queue --vec-env dummy --seed 0 --eval-freq 1024 --eval-episodes 20"
    for sign in (-100_000, 1):
        flags = f"--env-kwargs reward_sign:{sign} -params {SMALL}", ["objective:'min flow'"]
        finish(job, "-conf", conf, "-f", logs, *flags)
    finish(job, "-conf", conf, "-f", logs, f"-params {SMALL} stop_at:-100")
    return logs


@pytest.mark.slow
def test_each_objective_has_its_ranking_with_held_out_scores_baselines_and_diagnoses(queues, capsys):
    rows, said = table_of(capsys, queues)
    groups = [row for row in rows if row["kind"] == "group"]
    assert [row["objective"] for row in groups] == ["max reward", "min flow", "min flow"]
    by_reward, bad, good = groups  # The two are of other env_kwargs, and so are ranked apart.
    assert float(good["mean"]) < float(bad["mean"])
    assert "differ in objective" in said
    assert (by_reward["stop_reasons"], good["diagnoses"]) == ("stop_at", "behind_a_baseline")
    assert "reward_scale" in bad["diagnoses"]
    final, *_, rule = record_of(queues / "ppo_mask/Queue_2")["held_out"]["players"]
    for player, row in ((final, good), (rule, rows[-2])):
        recorded = [player["metrics"]["flow"], *player["intervals"]["flow"]]
        assert [float(row[f"flow/{part}"]) for part in ("mean", "low", "high")] == recorded
        assert "{:.2f} [{:.2f}, {:.2f}]".format(*recorded) in said
    for group in (good, bad):
        ranked_together = [row["group"] for row in rows if row["ranking"] == group["ranking"]]
        assert ranked_together == [group["group"], rule["name"], "random"]
    assert command(capsys, "report", queues, "-o", queues / "table.json")[0] == 0
    assert [str(row["mean"]) for row in json.loads((queues / "table.json").read_text())] == [
        row["mean"] for row in rows
    ]


@pytest.mark.slow
def test_the_page_has_the_curves_of_metrics_and_of_the_learner_and_says_what_went_wrong(queues, capsys):
    found = read_runs([queues / "ppo_mask/Queue_2"], pytest.fail)[0]
    flows = np.load(found.path / "evaluations.npz")["flow"].mean(1)
    assert found.curves["evaluation/flow"][1] == pytest.approx(flows)
    assert found.curves["steps/flow"][1][-1] < found.curves["steps/flow"][1][0]
    assert 0 < found.curves["entropy"][1][-1] < found.curves["entropy"][1][0] < np.log(5)
    assert {"approx_kl", "explained_variance"} < set(found.curves)
    assert command(capsys, "report", queues, "-o", queues / "page.html")[0] == 0
    page = (queues / "page.html").read_text()
    for text in (
        "Evaluation flow<",
        "Explained variance<",
        ">random</text>",
        "Rewards are large",
        "has reached",
    ):
        assert text in page


def test_runs_of_the_released_version_are_reported(tmp_path, capsys):
    code, _ = command(capsys, "report", ROOT / "tests/compat/format_1", "-o", tmp_path / "table.json")
    rows = json.loads((tmp_path / "table.json").read_text())
    assert (code, {row["objective"] for row in rows}) == (0, {"max reward"})
    assert any(row["mean"] is not None for row in rows)


def labels_in(logs):
    rows = json.loads(vecmask.report(logs, logs / "table.json", verbose=0).read_text())
    return {row["group"]: row["runs"] for row in rows}


def test_a_group_goes_by_its_name_and_by_its_settings_where_the_name_is_not_enough(trained, tmp_path):
    for name, setting in [
        *[("seeds", "")] * 2,
        ("twin", ""),
        *(("grid", f"vf_coef: {value}\n") for value in (0.1, 0.1, 0.2)),
        *((None, f"env_kwargs: {{size: {size}, same: 1}}\n") for size in (10, 20)),
    ]:
        clone(trained, tmp_path, 1, setting=setting, name=name)
    assert labels_in(tmp_path) == {
        "seeds": 2,
        "twin": 1,
        "grid, vf_coef 0.1": 2,
        "grid, vf_coef 0.2": 1,
        "ppo_mask, env_kwargs.same 1, env_kwargs.size 10": 1,
        "ppo_mask, env_kwargs.same 1, env_kwargs.size 20": 1,
    }


def test_labels_stay_short_and_apart_however_many_settings_differ(trained, tmp_path):
    for value in range(3):
        clone(trained, tmp_path, 1, setting=f"env_kwargs: { ({f'key_{n}': value for n in range(20)}) }\n")
    assert list(labels_in(tmp_path)) == [f"ppo_mask, env_kwargs.key_0 {value}, ..." for value in range(3)]
    clone(trained, tmp_path, 1)
    clone(trained, tmp_path, 1, name="ppo_mask")
    assert len(labels_in(tmp_path)) == 5


@pytest.mark.slow
def test_the_legend_has_each_name_as_text(trained, tmp_path, monkeypatch, capsys):
    from matplotlib.figure import Figure

    names, legends = ["_hidden", "$x^{", "<b>\x1b[31m"], []
    for name in names:
        clone(trained, tmp_path, 1, name=name)
    save = Figure.savefig

    def noting(figure, *args, **options):
        legends.extend(text.get_text() for part in figure.subfigs for text in part.legends[0].get_texts())
        save(figure, *args, **options)

    monkeypatch.setattr(Figure, "savefig", noting)
    page = vecmask.report(tmp_path, tmp_path / "page.html", png=tmp_path / "curves.png").read_text()
    assert legends == ["_hidden", "$x^{", r"<b>\x1b[31m"]
    assert "&lt;b&gt;" in page
    assert "\x1b" not in page + capsys.readouterr().out


@pytest.mark.slow
def test_the_function_takes_runs_and_leaves_matplotlib_as_it_was(trained, tmp_path):
    for score in (1, 2, 9):
        clone(trained, tmp_path / "logs", score)
    script = """
import sys, matplotlib, vecmask
matplotlib.use("pdf")
matplotlib.rcParams["axes.facecolor"] = "#123456"
before, function = dict(matplotlib.rcParams), vecmask.report
page = vecmask.report(vecmask.list_runs()[:2], csv="two.csv", png="two.png", verbose=0)
vecmask.report(vecmask.list_runs()[2], "one.csv", verbose=0)
assert dict(matplotlib.rcParams) == before and vecmask.report is function
print(page, "#123456" in page.read_text(), {"torch", "matplotlib.pyplot"} & set(sys.modules))
"""
    done = run(["-c", f"import sys; sys.path.insert(0, {str(ROOT)!r})" + script], cwd=tmp_path)
    assert done.stdout == "report.html False set()\n", done.stderr
    for name, mean in (("two.csv", "1.5"), ("one.csv", "9.0")):
        assert [row["mean"] for row in csv.DictReader((tmp_path / name).read_text().splitlines())] == [mean]


def test_the_function_names_every_problem_and_writes_nothing(tmp_path):
    with pytest.raises(ConfigError) as refusal:
        vecmask.report([tmp_path / "nowhere", 3], tmp_path / "page.pdf", csv=tmp_path / "table.csv", png=True)
    places = [problem.where for problem in refusal.value.problems]
    assert places == ["-o", "--png", str(tmp_path / "nowhere"), "folders"]
    with refused("no-run", "^folders: "):
        vecmask.report([], tmp_path / "page.html")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_a_long_runs_kept_curves_are_those_of_its_monitor_files_until_one_changes(tmp_path):
    path = finish(
        "--algo ppo_mask --env tests.evaluation.envs:Queue -n 6000 --eval-freq -1",
        "-params n_envs:1 -f",
        tmp_path,
    ).path

    def curve():
        (found,) = read_runs([tmp_path], pytest.fail)
        return np.array([found.curves["steps"], found.curves["seconds"]])

    kept, cache = curve(), (path / "curves.json").read_bytes()
    (path / "curves.json").write_bytes(cache[:50])
    np.testing.assert_array_equal(curve(), kept)
    (path / "curves.json").write_bytes(cache)
    monitor = path / "0.monitor.csv"
    monitor.write_text(monitor.read_text().replace("\n-", "\n+"))
    np.testing.assert_array_equal(curve()[:, 1], -kept[:, 1])
