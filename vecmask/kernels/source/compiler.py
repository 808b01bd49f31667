"""One library of kernels as one object file for this processor. `launcher.py` runs this."""

import inspect
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import binding as llvm

from vecmask.kernels.library import CONTINUOUS, MLP, SETS, target_machine
from vecmask.kernels.source import acting, continuous, dqn, ppo, set_ppo
from vecmask.kernels.source.jit import OPTIONS, numba_type

ENTRY_POINTS: dict[str, tuple[Callable[..., int], ...]] = {
    MLP: (acting.act, dqn.dqn_update, ppo.estimate_advantages, ppo.evaluate_rollout, ppo.ppo_update),
    CONTINUOUS: (continuous.continuous_update, continuous.help_with_updates),
    SETS: (
        set_ppo.act_on_items,
        ppo.estimate_advantages,
        set_ppo.evaluate_items,
        set_ppo.ppo_update_on_items,
    ),
}

_C_MATHS = ("sqrt", "exp", "log", "cos", "pow", "copysign")
_NO_COUNTING = "define void @NRT_incref(ptr) { ret void }  define void @NRT_decref(ptr) { ret void }"
"""Python owns every array, so there are no references for numba's runtime to count."""


def _module_of(function: Callable[..., int]) -> Any:
    parameters = inspect.signature(function).parameters.values()
    signature = numba.int64(*(numba_type(parameter.annotation) for parameter in parameters))
    compiled = numba.cfunc(signature, **OPTIONS)(function)
    module = llvm.parse_assembly(compiled.inspect_llvm())
    module.get_function(compiled.native_name).name = f"vecmask_{function.__name__}"
    return module


def object_code(library: str) -> bytes:
    """Link a library's entry points into one module, optimise it as a whole, and return its machine code."""
    module, *others = map(_module_of, ENTRY_POINTS[library])
    for other in (*others, llvm.parse_assembly(_NO_COUNTING)):
        module.link_in(other)
    for symbol in (*module.functions, *module.global_variables):
        if not (symbol.is_declaration or symbol.name.startswith(("vecmask_", "llvm."))):
            symbol.linkage = "internal"
    machine = target_machine()
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=3))
    passes.getModulePassManager().run(module, passes)
    declared = [
        symbol.name for symbol in (*module.functions, *module.global_variables) if symbol.is_declaration
    ]
    outside = [name for name in declared if not name.startswith(("llvm.", *_C_MATHS))]
    if outside:
        raise RuntimeError(f"a kernel allocates or raises, and so would need numba to run: {outside[:3]}")
    return machine.emit_object(module)
