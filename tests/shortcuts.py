"""Work that is the same in every test, done once. A test that starts a `fresh` interpreter has none of it."""

import importlib
import pkgutil
import sys
from contextlib import suppress
from functools import cache
from typing import Annotated


def load_vecmask(without):
    """Import each module that needs none of these libraries, and what it would load at its first use."""
    import pydantic

    import vecmask
    from vecmask.kernels.library import MLP, SETS, engine

    left_out = [name for name in without.split() if name not in sys.modules]
    sys.modules.update(dict.fromkeys(left_out))  # An import of one of these now fails at once.
    try:
        for module in pkgutil.walk_packages(vecmask.__path__, "vecmask."):
            if not module.name.endswith("__main__"):
                with suppress(ImportError):
                    importlib.import_module(module.name)
    finally:
        for name in left_out:
            del sys.modules[name]
    for name in ("scipy.optimize", "scipy.special", "torch._dynamo", "envpool"):
        with suppress(ImportError):
            importlib.import_module(name)
    engine(MLP)
    engine(SETS)
    pydantic.TypeAdapter(Annotated[int, pydantic.Field(ge=0)])


def keep_onnx_operators():
    """Have torch build its table of ONNX operators once. It takes a second, at every export."""
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    ONNXRegistry.from_torchlib = staticmethod(cache(ONNXRegistry.from_torchlib))
