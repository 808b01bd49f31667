"""What each job asks Ray for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from vecmask.config.flags import StudyConfig
from vecmask.tuning.jobs import Job

Nodes = Sequence[Mapping[str, float]]
"""Each node's resources, under Ray's names."""


class TaskRequest(NamedTuple):
    """`job` has the device that goes with `gpus`, and `note` says why it may have to wait."""

    job: Job
    cpus: int
    gpus: float
    note: str


@dataclass
class Resources:
    """With `--device auto` only a job's own preflight shows whether it has a use for a GPU, since a trial's
    settings may rule out the fused learner. So it starts with none, and asks for one before it trains.

    :param cores: those that a job can use
    :param device: the flag's
    :param counts_gpus: false if it is known that torch cannot use them
    """

    flags: StudyConfig
    cores: int
    device: str
    counts_gpus: bool = True
    _has_seen_a_gpu: bool = False  # A lost GPU node is waited for: on the CPU its job might take weeks.

    @property
    def _share(self) -> float:
        return self.flags.gpus_per_job or 1

    @property
    def _names_a_gpu(self) -> bool:
        return self.device.startswith(("cuda", "xpu"))

    def n_jobs(self, nodes: Nodes) -> int:
        if self.flags.n_jobs != -1:
            return self.flags.n_jobs
        return max(1, self._room(nodes, self._share * self._names_a_gpu))

    def request(self, job: Job, nodes: Nodes, needs_gpu: bool = False) -> TaskRequest:
        self._has_seen_a_gpu |= self.counts_gpus and any(node.get("GPU") for node in nodes)
        trains, is_auto = not job.baselines_on, self.device == "auto"
        if trains and (needs_gpu or self._names_a_gpu):
            job = replace(job, gpu="reserved")
            return TaskRequest(job, self._cpus(nodes, self._share), self._share, self._note_on_gpus(nodes))
        # Ray does not hide the GPUs from a task that has none, and `auto` would take the first.
        device = "cpu" if is_auto or self._names_a_gpu else self.device
        may_ask = trains and is_auto and self._has_seen_a_gpu
        job = replace(job, config=replace(job.config, device=device), gpu="on request" if may_ask else "none")
        is_idle = self.flags.gpus_per_job and is_auto and not self._has_seen_a_gpu
        note = "--gpus-per-job has no effect while no Ray node has a GPU to use." if is_idle else ""
        return TaskRequest(job, self._cpus(nodes, 0), 0, note)

    def _cpus(self, nodes: Nodes, gpus: float) -> int:
        """No more than a node that can take the job has."""
        most = max((node.get("CPU", 0) for node in nodes if node.get("GPU", 0) >= gpus), default=0)
        return min(self.cores, int(most) or self.cores)

    def _room(self, nodes: Nodes, gpus: float) -> int:
        """How many jobs fit at once. A job's share lies on one GPU."""
        cpus = self._cpus(nodes, gpus)
        by_cpus = [int(node.get("CPU", 0)) // cpus for node in nodes]
        by_gpus = [int(node.get("GPU", 0)) * int(1 / gpus) for node in nodes] if gpus else by_cpus
        return sum(map(min, by_cpus, by_gpus))

    def _note_on_gpus(self, nodes: Nodes) -> str:
        if not (gpus := int(sum(node.get("GPU", 0) for node in nodes))):
            return "No Ray node has a GPU. The jobs that need one wait until one joins."
        if (room := gpus * int(1 / self._share)) < self.n_jobs(nodes):
            return (
                f"Ray's GPUs take {room} of the jobs at a time. With a lower --gpus-per-job, more share each."
            )
        return ""
