"""A run's evaluations: its instances, objective, baselines, final score and stop conditions."""

import json
import time
from types import SimpleNamespace

import numpy as np
import pytest
from stable_baselines3.common.callbacks import BaseCallback

import vecmask
from tests.evaluation.envs import Queue
from tests.helpers import SMALL, Watcher, check, command, finish, record_of, train
from vecmask.play import loop
from vecmask.training import callback, evaluator

pytestmark = pytest.mark.slow
RULES = "tests.evaluation.envs"


@pytest.fixture
def job(tmp_path):
    def words(entry="", flags=""):
        (conf := tmp_path / "queue.yml").write_text(f"default: {{n_timesteps: 1024, n_envs: 2, {entry}}}")
        start = f"--algo ppo_mask --env {RULES}:Queue --eval-freq 256 --seed 0 --vec-env dummy {flags}"
        return start, "-conf", conf, "-f", tmp_path, f"-params {SMALL}"

    return words


def arrays_of(folder):
    return dict(np.load(folder.evaluations))


def test_every_evaluation_of_every_seed_and_layout_has_the_same_instances_and_the_last_score_others(job):
    entry = "metrics: [instance], eval_episodes: 7"
    in_workers = "--vec-env subproc --resume"
    assert train(*job(entry, in_workers), listener=Watcher(512)).status == "interrupted"
    runs = [finish(*job(entry, flags)) for flags in (in_workers, "--seed 1 --n-eval-envs 3")]
    rows = np.concatenate([arrays_of(run)["instance"] for run in runs])
    assert rows.shape == (8, 7)
    assert (rows == rows[0]).all()
    assert len(set(rows[0])) == 7
    first, second = (record_of(run.path)["held_out"]["players"][0]["metrics"]["instance"] for run in runs)
    assert first == second != pytest.approx(rows[0].mean())


def test_evaluating_does_not_change_what_is_learnt(job):
    runs = [finish(*job("eval_deterministic: false", f"--eval-freq {n}")) for n in (256, -1)]
    first, second = (vecmask.load(run.path).model.policy.parameters_to_vector() for run in runs)
    assert (first == second).all()


def test_the_users_instances_set_the_number_of_episodes_and_are_the_final_ones_too(job):
    entry = "metrics: instance, eval_options: [{times: [1, 1, 1, 1, 1]}, {times: [0, 0, 0, 1, 1]}]"
    folder = finish(*job(entry))
    assert arrays_of(folder)["instance"].tolist() == [[5, 2]] * 4
    assert record_of(folder.path)["held_out"]["players"][0]["metrics"] == {"instance": 3.5}
    assert check(*job(entry, "--eval-episodes 5")).plan.config.eval_episodes == 5


def test_the_objective_picks_the_best_model_even_against_the_reward(job, any_seed):
    entry = "objective: min flow, env_kwargs: {reward_sign: -1}, learning_rate: 0.01, eval_episodes: 20"
    outcome = train(*job(entry, f"--seed {any_seed}"))
    flows = arrays_of(outcome.folder)["flow"].mean(1)
    assert outcome.best_score == flows.min() < flows.max()
    best = vecmask.load(outcome.folder.best_model).model
    _, recorded = record_of(outcome.folder.path)["held_out"]["players"]
    again = vecmask.evaluate(best, Queue(), 100, seed=0, metrics=["flow"])
    assert again.metrics["flow"].mean() == recorded["metrics"]["flow"]
    assert best.num_timesteps == arrays_of(outcome.folder)["timesteps"][flows == flows.min()][-1]
    assert record_of(outcome.folder.path)["score"] == pytest.approx(
        outcome.held_out.players["final model"].measures["flow"].mean()
    )


def test_of_equal_evaluations_the_last_gives_the_best_model_and_none_is_progress(job):
    outcome = train(*job("objective: min instance, stop_patience: 2"))  # No play changes that metric.
    assert arrays_of(outcome.folder)["timesteps"].tolist() == [256, 512, 768]
    assert vecmask.load(outcome.folder.best_model).model.num_timesteps == 768


def test_an_evaluation_that_lacks_the_objective_in_an_episode_is_never_the_best(job):
    outcome = train(*job("objective: min flow, env_kwargs: {drops: 0.5}"), listener=(notes := Watcher()))
    assert not outcome.folder.best_model.exists()
    assert sum("ended with no number under 'flow'" in note for note in notes.notes) == 1


@pytest.mark.parametrize(("algo", "own"), [("ppo_mask", SMALL), ("dqn_mask", "buffer_size:1024")])
def test_baselines_are_shown_beside_each_evaluation_and_at_the_end(job, algo, own, capsys, tmp_path):
    words = job(f"objective: min flow, baselines: [{RULES}.shortest, {RULES}.longest, random]")
    code, text = command(capsys, "train", *words[:-1], f"--algo {algo} --eval-episodes 30 -params {own}")
    assert code == 0
    assert text.count(f"\n  loses to {RULES}.shortest by") == 4
    assert f"On flow, final model beats {RULES}.longest by" in text
    stored = json.loads((tmp_path / algo / "Queue_1" / "baselines.json").read_text())
    record = record_of(tmp_path / algo / "Queue_1")
    assert len(stored["random"]["reward"]) == 30
    assert record["baselines"]["random"]["mean_reward"] == pytest.approx(np.mean(stored["random"]["reward"]))
    assert record["held_out"]["players"][-1]["mean_reward"] == pytest.approx(
        vecmask.evaluate("random", Queue(), 100, seed=0).mean_reward
    )


def test_eval_env_kwargs_change_only_the_arguments_that_they_name(job):
    folder = finish(*job("env_kwargs: {n: 3}, eval_env_kwargs: {reward_sign: -1}"))
    assert arrays_of(folder)["results"].min() > 0
    assert arrays_of(folder)["ep_lengths"].max() == 3


STOP = "callback: [{stable_baselines3.common.callbacks.StopTraining"


@pytest.mark.parametrize(
    ("entry", "reason", "steps"),
    [
        ("objective: min flow, stop_at: 100", "stop_at: flow", 256),
        ("stop_patience: 2, learning_rate: 0", "stop_patience: no better reward in 2 evaluations", 768),
        (f"{STOP}OnRewardThreshold: {{reward_threshold: -100}}}}]", "callback: StopTrainingOnReward", 256),
        (
            f"learning_rate: 0, {STOP}OnNoModelImprovement: {{max_no_improvement_evals: 1}}}}]",
            "callback",
            768,
        ),
    ],
)
def test_a_stop_condition_finishes_the_run_and_is_recorded(job, entry, reason, steps):
    record = record_of(finish(*job(entry)).path)
    assert (record["status"], record["num_timesteps"]) == ("finished", steps)
    assert record["stop_reason"].startswith(reason)


def test_patience_counts_the_evaluations_before_a_resume(job):
    words = job("stop_patience: 2, learning_rate: 0", "--resume")
    train(*words, listener=Watcher(512))
    assert record_of(finish(*words).path)["num_timesteps"] == 768


@pytest.mark.parametrize("algo", ["ppo", "ars"])
def test_a_time_limit_finishes_the_run(algo, tmp_path):
    words = f"--algo {algo} --env CartPole-v1 -n 1e9 -params n_envs:1 time_limit:0.5s -f"
    assert record_of(finish(words, tmp_path).path)["stop_reason"] == "time_limit: 0.5 s have passed"


@pytest.mark.parametrize(
    ("entry", "code", "advice"),
    [
        ("time_limit: 30", "invalid-value", "unit"),
        ("objective: makespan", "invalid-value", "min makespan"),
        ("metrics: [results]", "invalid-value", "evaluations.npz"),
        ("baselines: [spt]", "invalid-value", "import path"),
    ],
)
def test_a_bad_setting_is_refused(job, entry, code, advice):
    problem = check(*job(entry)).problems[0]
    assert (problem.code, advice in str(problem)) == (code, True)


class Marks(BaseCallback):
    def _on_step(self):
        (self.run_folder / "mark").touch()
        return True


def test_a_callback_knows_its_runs_folder(job):
    assert (finish(*job(f"callback: {__name__}.Marks")).path / "mark").exists()


class Endless(Queue):
    def step(self, action):
        time.sleep(0.001)
        return self.times, 0.0, False, False, {}


def test_an_episode_that_does_not_end_is_reported_before_it_is_cut_off(job, monkeypatch):
    monkeypatch.setattr(loop, "MAX_EPISODE_STEPS", 500)
    monkeypatch.setattr(evaluator, "_ENDLESS_SECONDS", 0.1)
    flags = f"--env {__name__}:Endless -n 256 --eval-episodes 1"
    train(*job("final_episodes: 1", flags), listener=(notes := Watcher()))
    assert "has not ended after" in notes.notes[0]
    assert "was cut off at 500 steps" in notes.notes[1]
    assert "the model" in notes.players


def test_the_time_that_baselines_take_is_no_part_of_the_speed(job, monkeypatch):
    late = [0.0]
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + late[0], perf_counter=time.perf_counter)
    monkeypatch.setattr(callback, "time", clock)

    class TakesADay(Watcher):
        def played_baselines(self, baselines):
            late[0] = 86_400.0

    outcome = train(*job("baselines: [random]"), listener=TakesADay())
    assert outcome.progress.steps_per_second > 1


class EndlessForAModel(Queue):
    """Random play ends its episodes at once, and a policy that always takes the same action never does."""

    def reset(self, *, seed=None, options=None):
        self.taken = set()
        super().reset(seed=seed)
        return self.times, {}

    def action_masks(self):
        return np.ones(self.n, bool)

    def step(self, action):
        self.taken.add(int(action))
        return self.times, -1.0, len(self.taken) > 1, False, {}


@pytest.mark.parametrize("n_envs", [1, 3])
def test_a_final_model_that_goes_round_in_circles_plays_only_as_many_instances_as_an_evaluation(
    job, monkeypatch, n_envs
):
    monkeypatch.setattr(loop, "MAX_EPISODE_STEPS", 50)
    flags = f"--env {__name__}:EndlessForAModel -n 256 --eval-episodes 4 --n-eval-envs {n_envs}"
    held_out = record_of(finish(*job("baselines: [random], final_episodes: 100", flags)).path)["held_out"]
    model, *_, chance = held_out["players"]
    assert (held_out["n_episodes"], model["mean_reward"]) == (4, -50)
    assert chance["mean_reward"] == vecmask.evaluate("random", EndlessForAModel(), 4, seed=0).mean_reward


class LosesItsMask(EndlessForAModel):
    """Its mask goes bad later than the probe looks, and only for a policy that repeats itself."""

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return super().reset(seed=seed)

    def action_masks(self):
        return np.ones(self.n if self.steps < 40 else 1, bool)

    def step(self, action):
        self.steps += 1
        obs, reward, is_over, _, info = super().step(action)
        return obs, reward, is_over, self.steps == 45, info


def test_a_fault_of_the_mask_does_not_end_a_model_that_has_trained_without_it(job, capsys):
    flags = f"--algo ppo --env {__name__}:LosesItsMask -n 256 --eval-episodes 2"
    outcome = train(*job("final_episodes: 2", flags), listener=(notes := Watcher()))
    assert arrays_of(outcome.folder)["results"].tolist() == [[-45, -45]]
    assert sum("illegal actions of the model are not counted" in note for note in notes.notes) == 1
    code, said = command(capsys, "enjoy", outcome.folder.path, "--no-render --n-episodes 1")
    assert (code, "Mean reward: -45.00" in said, "Illegal actions are not counted" in said) == (0, True, True)
