"""What multiprocessing's fork server loads once, so that no probe and no env worker has to.

That is each module of vecmask that needs no heavy library. Nothing here registers an env, so a worker must
still be told of those.
"""

import importlib
import pkgutil
import sys
from contextlib import suppress

import vecmask

_HEAVY = (
    "torch stable_baselines3 sb3_contrib rl_zoo3 optuna sqlalchemy scipy matplotlib ray envpool onnxruntime "
    "numba"
).split()

sys.modules.update(dict.fromkeys(_HEAVY))  # An import of one of these now fails at once.
try:
    # A child runs its parent's main script again, and that may be pytest's.
    for name in ["pytest", *(found.name for found in pkgutil.walk_packages(vecmask.__path__, "vecmask."))]:
        if not name.endswith("__main__"):
            with suppress(ImportError):
                importlib.import_module(name)
finally:
    for name in _HEAVY:
        del sys.modules[name]
