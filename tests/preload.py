"""What multiprocessing's fork server loads once, so that no probe and no env worker has to.

A worker imports the test module that has its env or its rule, and most of those load torch. So a test that
workers load no torch runs a command in a new interpreter. Nothing here registers an env, so a worker must
still be told of those.
"""

import gc
import importlib
import pkgutil
import sys
from contextlib import suppress
from typing import Annotated

import pydantic

import vecmask

_LEFT_OUT = "rl_zoo3 optuna sqlalchemy scipy matplotlib ray envpool onnxruntime numba".split()

sys.modules.update(dict.fromkeys(_LEFT_OUT))  # An import of one of these now fails at once.
try:
    # A child runs its parent's main script again, and that may be pytest's.
    for name in ["pytest", *(found.name for found in pkgutil.walk_packages(vecmask.__path__, "vecmask."))]:
        if not name.endswith("__main__"):
            with suppress(ImportError):
                importlib.import_module(name)
finally:
    for name in _LEFT_OUT:
        del sys.modules[name]

# What each child would otherwise load for itself, at its first setting and its first action.
importlib.import_module("llvmlite.binding")
pydantic.TypeAdapter(Annotated[int, pydantic.Field(ge=0)])
gc.freeze()  # Or each child's first collection would copy all of that.
