"""`--vec-env ray` on a local Ray: a slow env's share of its limit, and what a worker costs the driver.

python -m benchmarks.cluster [--smoke]
"""

import sys
import tempfile
import time
from contextlib import closing, contextmanager
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

import vecmask
from benchmarks.report import print_table
from vecmask.backends.cluster import Cluster, Connection

STEP_SECONDS, N_STEPS = 0.05, 128
PPO = {"n_steps": N_STEPS, "batch_size": 256, "n_epochs": 4}


class Usage(NamedTuple):
    """The driver's, so far. `cpu` counts Ray's threads in its process too."""

    wall: float
    cpu: float
    sent: int
    received: int
    messages: int


class Meter(BaseCallback):
    """Reads the clocks and the counters where each rollout starts and ends. An update lies between two."""

    reads_locals = False
    due_at = float("inf")

    def __init__(self):
        super().__init__()
        self.sent = self.received = self.messages = 0
        self.starts, self.ends = [], []

    def _usage(self):
        return Usage(time.perf_counter(), time.process_time(), self.sent, self.received, self.messages)

    def _on_rollout_start(self):
        self.starts.append(self._usage())

    _on_training_end = _on_rollout_start

    def _on_rollout_end(self):
        self.ends.append(self._usage())

    def _on_step(self):
        return True

    @contextmanager
    def counting(self):
        """The payloads, without Ray's own headers. The weights are put once, for all the workers."""
        import ray

        from vecmask.backends.ray_pool import Actor

        put, ask = ray.put, Actor.ask

        def counted_put(value):
            self.sent += len(value)
            return put(value)

        def count_answer(future):
            self.received += len(future.result() or b"")

        def counted_ask(actor, *args, **options):
            ask(actor, *args, **options)
            self.messages += 1
            actor.requests[-1].future.add_done_callback(count_answer)

        with patch("ray.put", counted_put), patch.object(Actor, "ask", counted_ask):
            yield


def measure(n_envs, n_rollouts, rollouts):
    """The mean usage of a rollout, and of an update. The first, in which workers load, is left out."""
    with tempfile.TemporaryDirectory() as folder, (meter := Meter()).counting():
        vecmask.train(
            "ppo_mask",
            "benchmarks.envs:Synthetic",
            params=PPO | {"n_envs": n_envs, "callback": [meter]},
            n_timesteps=(1 + n_rollouts) * n_envs * N_STEPS,
            log_folder=folder,
            env_kwargs={"shape": (64,), "wait_seconds": STEP_SECONDS},
            vec_env="ray",
            n_workers=n_envs,
            rollouts=rollouts,
            eval_freq=-1,
            verbose=0,
        )
    starts, ends = np.array(meter.starts[1:]), np.array(meter.ends[1:])
    return Usage(*(ends - starts[:-1]).mean(0)), Usage(*(starts[1:] - ends).mean(0))


def row(rollouts, n_workers, rollout, update):
    limit = N_STEPS * STEP_SECONDS
    return {
        "envs, a worker each": n_workers,
        "rollouts": rollouts,
        "share of the limit": f"{limit / (rollout.wall + update.wall):.1%}",
        "update": f"{update.wall * 1e3:.0f} ms",
        "driver CPU": f"{rollout.cpu / n_workers * 1e3:.1f} ms",
        "messages": f"{rollout.messages / n_workers:.0f}",
        "bytes in": f"{rollout.received / n_workers:,.0f}",
        "bytes put, for all": f"{rollout.sent:,.0f}",
    }


def limits(fewer, more):
    """From what each further worker has cost. Each argument is `(n_workers, rollout, update)`."""
    seconds, added = N_STEPS * STEP_SECONDS, more[0] - fewer[0]
    collecting, updating = (more[1].cpu - fewer[1].cpu) / added, (more[2].wall - fewer[2].wall) / added
    saturating, nearly_free = seconds / collecting, seconds * (1 / 0.85 - 1) / updating
    return {
        "collecting, for a further worker": f"{collecting * 1e3:.1f} ms",
        "updating, for a further worker": f"{updating * 1e3:.1f} ms",
        "workers at 85% of the limit": f"{min(nearly_free, saturating):,.0f}",
        "workers that saturate the driver": f"{saturating:,.0f}",
        "most steps/s": f"{N_STEPS / (collecting + updating):,.0f}",
    }


if __name__ == "__main__":
    few, many, n_rollouts = (1, 6, 1) if "--smoke" in sys.argv else (8, 32, 4)
    cases = (few, "workers"), (many, "workers"), (many, "lockstep")
    with closing(Connection(Cluster(), "--vec-env ray")):
        found = [(n, *measure(n, n_rollouts, rollouts)) for n, rollouts in cases]
    print("The driver's CPU, messages and bytes in are for each worker and rollout.\n")
    print_table([row(rollouts, *usage) for (_, rollouts), usage in zip(cases, found, strict=True)])
    print()
    print_table([limits(*found[:2])])
