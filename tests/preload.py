"""What multiprocessing's fork server loads once, so that no probe, env worker or job has to.

A worker imports the test module that has its env or its rule, and most of those load torch. So a test that
workers load no torch runs a command in a new interpreter. Nothing here registers an env, so a worker must
still be told of those.
"""

import gc
import importlib

from tests.shortcuts import load_vecmask

gc.disable()
importlib.import_module("pytest")  # A child runs its parent's main script again, and that may be pytest's.
load_vecmask(without="rl_zoo3 optuna sqlalchemy matplotlib ray envpool onnxruntime numba")
gc.freeze()  # Or each child's first collection would copy all of that.
gc.enable()
