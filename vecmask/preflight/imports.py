"""Hold the user's modules, as this process has them, against what a worker would import.

A script or a notebook may have set values in them, which the workers then need too. Or a file may have been
edited since it was imported, and the workers would run other code than the caller sees.
"""

import inspect
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from datetime import datetime
from pathlib import Path
from types import FunctionType

import cloudpickle
import psutil

from vecmask.backends.shared_memory import WorkerPool
from vecmask.config.fingerprints import Place, Survey, digest_at
from vecmask.config.plan import Plan
from vecmask.config.references import MAIN
from vecmask.envs.live import DEFAULTS, ModuleState, fresh_digests
from vecmask.errors import ConfigError, Problem, WorkerError, one_line
from vecmask.preflight.findings import ImportFacts


class _Importer:
    """What a new process hosts."""

    digests = staticmethod(fresh_digests)

    def close(self) -> None:
        """A host must have this method. This one has nothing to close."""


def compare_with_a_new_process(surveys: Iterable[Survey], timeout: float | None) -> ImportFacts:
    """Return how the values that the surveys have reached differ from those of a new import.

    Raises a ConfigError if a module's file has other code than this process has loaded.
    """
    values: dict[Place, object] = {}
    filled: set[Place] = set()
    for survey in surveys:
        filled |= survey.filled
        values |= {place: value for place, value in survey.places.items() if _is_importable(place)}
    values |= _default_arguments_in(values)
    if not values:
        return ImportFacts()

    fresh = _digests_in_a_new_process(list(values), timeout)
    differing = [place for place in fresh if fresh[place] != digest_at(place, values[place])]
    code = {place: digest for place, digest in fresh.items() if _is_defined_at(place, values[place])}
    for place in differing:
        # An import hook, such as pytest's, also gives other code, but not from a newer file.
        if place in code and _is_newer_than_this_process(place.module):
            file = str(sys.modules[place.module].__file__)
            what = f"{place.name} is not as it was when this process imported {place.module}."
            fix = f"Workers would run the new code. Restart, or call importlib.reload({place.module})."
            raise ConfigError(Problem(file, what, fix, code="module-edited"))

    # A value that differs was set by the caller, or is new at each import. A second import tells which.
    facts = ImportFacts(caches={place.name for place in filled if fresh.get(place) == digest_at(place, {})})
    differing = [place for place in differing if place not in code]
    again = _digests_in_a_new_process(differing, timeout)
    to_send = {}
    for place in differing:
        if again.get(place) != fresh[place]:
            facts.volatile.add(place.name)
            if not _is_a_time(values[place]):
                facts.draws = True
            continue
        try:
            cloudpickle.dumps(values[place])
            to_send[place] = values[place]
        except Exception as error:
            facts.unsendable[place] = one_line(error)
    facts.state = ModuleState.of(to_send, code)
    return facts


def values_reach_the_workers(plan: Plan, facts: ImportFacts) -> Iterator[Problem]:
    if not plan.n_workers:
        return
    for place, reason in facts.unsendable.items():
        what = (
            f"{place.module}.{place.name} was set in this process, and cannot be sent to a worker: {reason}."
        )
        yield Problem("--env", what, "Have the env make it, or use --vec-env dummy.", code="cannot-pickle")


def _default_arguments_in(values: dict[Place, object]) -> dict[Place, object]:
    """Return the default arguments of the functions among these values, each under a place of its own."""
    defaults = {}
    for place, value in values.items():
        if isinstance(value, FunctionType) and _is_defined_at(place, value):
            for name in DEFAULTS:
                if getattr(value, name):
                    defaults[Place(place.module, f"{place.name}.{name}")] = getattr(value, name)
    return defaults


def _digests_in_a_new_process(places: list[Place], timeout: float | None) -> dict[Place, str]:
    if not places:
        return {}
    # A module that ends the process as it is imported is for the probe to report.
    with suppress(WorkerError), closing(WorkerPool([(_Importer, range(1))], timeout=timeout)) as pool:
        return pool.call("digests", places, makes_envs=True)[0]
    return {}


def _is_importable(place: Place) -> bool:
    """What a script, a notebook or a function defines travels by value, with all that it uses."""
    module = sys.modules.get(place.module)
    return place.module != MAIN and "<locals>" not in place.name and hasattr(module, "__file__")


def _is_defined_at(place: Place, value: object) -> bool:
    """Return whether it is a function or a class that has not been put there in the place of another."""
    if isinstance(value, property):
        value = value.fget
    elif callable(value) or isinstance(value, classmethod):
        value = inspect.unwrap(value)  # type: ignore[arg-type]
    if not isinstance(value, FunctionType | type):
        return False
    return (value.__module__, value.__qualname__) == place


def _is_a_time(value: object) -> bool:
    """Return whether it is a clock's reading from the life of this process."""
    age = time.time() - psutil.Process().create_time()
    if isinstance(value, float) and value > 1:
        return any(0 <= clock() - value <= age + 1 for clock in (time.time, time.monotonic))
    return isinstance(value, datetime)


def _is_newer_than_this_process(module: str) -> bool:
    with suppress(OSError):
        return Path(str(sys.modules[module].__file__)).stat().st_mtime > psutil.Process().create_time()
    return False
