import multiprocessing
import time
from contextlib import closing
from itertools import combinations
from multiprocessing import connection

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import check
from tests.tuning.studies import conf
from vecmask.config.run_config import RunConfig
from vecmask.training.signals import StopSignals
from vecmask.tuning.driver import Driver, JobList, TrialTable, free_ranks
from vecmask.tuning.jobs import Job
from vecmask.tuning.local_executor import LocalExecutor, wait_for_any


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(0, 6)), max_size=20))
def test_live_jobs_share_no_rank_and_take_the_lowest_that_are_free(events):
    live = []
    for n_envs, ending in events:
        del live[ending : ending + 1]
        ranks = free_ranks(RunConfig(n_eval_envs=2).with_values({"n_envs": n_envs}), live)
        taken = {rank for other in live for rank in other}
        lowest = next(first for first in range(999) if taken.isdisjoint(range(first, first + n_envs + 2)))
        assert ranks == range(lowest, lowest + n_envs + 2)
        live.append(ranks)


@pytest.mark.parametrize(("words", "n_eval_envs"), [("", 1), ("--n-eval-envs 3", 3)])
def test_a_jobs_ranks_cover_the_evaluation_envs_that_its_plan_chooses(words, n_eval_envs, tmp_path):
    flags = conf(tmp_path, {}, n_envs=4, rank_kwarg="level")
    report = check(flags, "--vec-env subproc --n-workers 2 --eval-episodes 8", words)
    assert report.plan.config.n_eval_envs == n_eval_envs
    assert free_ranks(report.looked_up, []) == range(4 + n_eval_envs)


@pytest.mark.slow
def test_the_driver_hands_a_finished_jobs_ranks_to_the_next(tmp_path):
    class Watched(LocalExecutor):
        def submit(self, name, job):
            firsts[name] = job.config.first_rank
            super().submit(name, job)
            assert all(abs(firsts[one] - firsts[other]) >= 3 for one, other in combinations(self._busy, 2))

    firsts, report = {}, check(conf(tmp_path, {}, n_envs=2), "--vec-env dummy")
    jobs = JobList({name: Job(report.looked_up, report.facts) for name in "abcd"})
    with closing(Watched(2)) as executor:
        Driver(executor, TrialTable(), StopSignals()).run(jobs)
    assert [result.status for result in jobs.results.values()] == ["finished"] * 4
    assert set(firsts.values()) == {0, 3}


def test_a_wait_on_many_jobs_keeps_to_the_handles_that_windows_takes(monkeypatch):
    def as_on_windows(ends, timeout, wait=connection.wait):
        assert len(ends) <= 63
        return wait(ends, timeout)

    monkeypatch.setattr(connection, "wait", as_on_windows)
    ours, theirs = zip(*(multiprocessing.Pipe(duplex=False) for _ in range(130)), strict=True)
    began = time.monotonic()
    wait_for_any(ours, 0.02)
    assert time.monotonic() - began >= 0.02
    theirs[-1].send(None)
    wait_for_any(ours, 60)
    assert time.monotonic() - began < 30
