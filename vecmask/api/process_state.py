"""Leave the caller's process as it was, after `vecmask.train`, `tune` or `export`."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from importlib import import_module
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from vecmask.config.references import MAIN
from vecmask.seeds import global_generators_kept


@contextmanager
def process_state_kept() -> Iterator[None]:
    """Put back what SB3, Ray, a renderer or an env changes. Training restores the signals and torch."""
    with warnings.catch_warnings(action="ignore"):
        # SB3 and Optuna import this. In a notebook it then asks for widgets, which our bar does not need.
        import_module("tqdm.auto")
    with (
        chdir(Path.cwd()),
        global_generators_kept(),
        _environment_kept(),
        _main_left_out(),
        _no_tqdm_monitor(),
    ):
        log = logging.getLogger("optuna")
        level = log.level or logging.INFO  # What Optuna sets when it is imported.
        try:
            yield
        finally:
            log.setLevel(level)


@contextmanager
def _environment_kept() -> Iterator[None]:
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before.items() - os.environ.items())


@contextmanager
def _no_tqdm_monitor() -> Iterator[None]:
    """Keep tqdm from starting a thread that never ends. torch's ONNX exporter makes a hidden bar."""
    bar: Any = import_module("tqdm").tqdm
    before = bar.monitor_interval
    bar.monitor_interval = 0
    try:
        yield
    finally:
        bar.monitor_interval = before


@contextmanager
def _main_left_out() -> Iterator[None]:
    """Keep new processes from running the caller's script again: they get its classes by value.

    multiprocessing leaves alone a main module whose own name is `__main__`. So a script needs no guard.
    """
    main = sys.modules[MAIN]
    before = getattr(main, "__spec__", None)
    main.__spec__ = ModuleSpec(MAIN, None)
    try:
        yield
    finally:
        main.__spec__ = before
