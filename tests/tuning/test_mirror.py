"""A sweep whose jobs have a disk of their own. They run in this process, and only their events get out."""

import pytest

from tests.helpers import check, record_of
from tests.tuning.studies import conf
from vecmask.run.folder import RunFolder
from vecmask.training.signals import StopSignals
from vecmask.tuning.driver import Driver, TrialTable
from vecmask.tuning.jobs import Result, Saved, run_job
from vecmask.tuning.sweep import Combination, Sweep

pytestmark = pytest.mark.slow


class Lossy:
    """Each job in turn is lost after so many of its `Saved`, of which the first is that of its start."""

    n_jobs, shares_disk = 1, False

    def __init__(self, *losses):
        self.losses, self.said = list(losses), []

    def submit(self, name, job):
        events = []
        result = run_job(job, lambda event: events.append(event) or True)
        self.said += [event for event in events if isinstance(event, str)]
        saves = [event for event in events if isinstance(event, Saved)]
        if self.losses:
            saves, result = saves[: self.losses.pop(0)], Result("vanished")
        self._events = [(name, event) for event in (*saves, result)]

    def events(self, timeout):
        return self._events


def sweep(tmp_path, executor):
    report = check(conf(tmp_path, {}, final_episodes=1), "--vec-env dummy --save-freq 64")
    driver = Driver(executor, TrialTable(), StopSignals())
    driver.run(seeds := Sweep([Combination.of("", report.looked_up, report)], [1], driver))
    return seeds.results["seed 1"]


@pytest.mark.parametrize(
    ("losses", "status", "resumed_at"),
    [
        ((0,), "finished", []),
        ((1,), "finished", []),
        ((2, 2, 2), "finished", [64, 128, 192]),
        ((2, 1), "vanished", [64]),
        ((99,), "finished", []),
    ],
)
def test_a_lost_run_goes_on_in_its_folder_for_as_long_as_it_gets_further(
    losses, status, resumed_at, tmp_path
):
    result = sweep(tmp_path, executor := Lossy(*losses))
    (path,) = tmp_path.glob("logs/ppo_mask/*")
    assert (result.status, result.folder, executor.losses) == (status, str(path), [])
    folder = RunFolder.at(path)
    assert [text for text in executor.said if "Resuming" in text] == [
        f"Resuming from {folder.checkpoint(steps)}, at step {steps}." for steps in resumed_at
    ]
    assert record_of(path)["num_timesteps"] == (256 if status == "finished" else 64)
    assert not folder.is_alive()


@pytest.mark.parametrize(("clears", "status"), [(True, "finished"), (False, "failed")])
def test_what_the_driver_could_not_write_is_written_later_or_fails_the_run(clears, status, tmp_path):
    obstacle = tmp_path / "logs/ppo_mask/Dial_1/rl_model_64_steps.zip"

    class Blocked(Lossy):
        def events(self, timeout):
            start, first, *rest = self._events
            yield start
            obstacle.mkdir()
            yield first
            if clears:
                obstacle.rmdir()
            yield from rest

    result = sweep(tmp_path, Blocked())
    assert (result.status, obstacle.is_file()) == (status, clears)
    assert (f"{obstacle} could not be written" in result.cause) != clears
