"""The backend table. Code asks a row what the backend can do; it never compares names."""

from dataclasses import dataclass

from vecmask.config.references import Ref


@dataclass(frozen=True)
class BackendRow:
    """One value of `--vec-env`.

    :param cls: its subclass of `backends.contract.Backend`
    :param has_workers: its envs run in other processes, so `--n-workers`, timeouts and restarts apply
    :param is_remote: those are Ray's actors, which take none of this machine's cores unless Ray says so
    :param is_vectorised: a library makes the whole batch, so there are no single envs to wrap or to move
    :param resets_as_one: a reset takes one seed and one set of options for the whole batch
    """

    cls: Ref
    has_workers: bool = False
    is_vectorised: bool = False
    resets_as_one: bool = False
    is_remote: bool = False


BACKENDS = {
    "dummy": BackendRow(Ref("vecmask.backends.in_process.InProcessBackend")),
    "subproc": BackendRow(Ref("vecmask.backends.shared_memory.SharedMemoryBackend"), has_workers=True),
    "ray": BackendRow(Ref("vecmask.backends.ray_backend.RayBackend"), has_workers=True, is_remote=True),
    "envpool": BackendRow(Ref("vecmask.backends.envpool.EnvPoolBackend"), is_vectorised=True),
    "native": BackendRow(
        Ref("vecmask.backends.gym_vector.GymVectorBackend"), is_vectorised=True, resets_as_one=True
    ),
}


def is_vectorised(name: str | None) -> bool:
    """Such a backend is part of what the env is: EnvPool's CartPole-v1 is another env than Gymnasium's."""
    return name in BACKENDS and BACKENDS[name].is_vectorised


def is_remote(name: str | None) -> bool:
    """Such a backend asks Ray for its workers' CPUs itself, and each step in lockstep crosses a network."""
    return name in BACKENDS and BACKENDS[name].is_remote


def resets_as_one(name: str | None) -> bool:
    """On such a backend, an evaluation's instances depend on how many envs play them."""
    return name in BACKENDS and BACKENDS[name].resets_as_one
