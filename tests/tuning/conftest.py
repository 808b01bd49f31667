import pickle
import queue
import threading

import cloudpickle
import pytest

from vecmask.tuning import driver
from vecmask.tuning.jobs import Evaluated, run_job


class ThreadExecutor:
    """Runs one job at a time in this process. Jobs and events are pickled, as between processes."""

    shares_disk = True

    def __init__(self, n_jobs):
        assert n_jobs == 1
        self.n_jobs = 1
        self._events = queue.Queue()
        self._answers = queue.Queue()

    def submit(self, name, job):
        def send(event):
            self._events.put((name, pickle.loads(pickle.dumps(event))))
            return self._answers.get() if isinstance(event, Evaluated) else True

        copy = pickle.loads(cloudpickle.dumps(job))
        threading.Thread(target=lambda: send(run_job(copy, send)), daemon=True).start()

    def events(self, timeout):
        try:
            return [self._events.get(timeout=timeout)]
        except queue.Empty:
            return []

    def answer(self, name, proceed):
        self._answers.put(proceed)

    def stop(self):
        """A thread hears no signal, so its job ends by itself."""

    def close(self):
        self._answers.put(False)


@pytest.fixture
def jobs_in_a_thread(monkeypatch):
    """Spare a test that is not about processes the start of one for its jobs."""
    monkeypatch.setattr(driver, "LocalExecutor", ThreadExecutor)
