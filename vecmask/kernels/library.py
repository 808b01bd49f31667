"""The kernels as machine code: compiled once for an installation, cached, and loaded without numba.

Loading numba and its own cache takes over a second and 50 MB, in the trainer and in every worker. So numba
runs in a process of its own, and the others load only the object file that it leaves.
"""

import ctypes
import functools
import hashlib
import os
import re
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from vecmask.errors import CompileError
from vecmask.kernels import cache

_HERE = Path(__file__).absolute().parent
_LAUNCHER = _HERE / "source" / "launcher.py"
_FINDS_THE_STANDARD_LIBRARY = ("PYTHONHOME", "PYTHONPLATLIBDIR")
_LOADING = threading.Lock()
"""`functools.cache` lets two threads each make an engine, and the one that it drops takes its code along."""

REPLY = "vecmask-object-code"
"""It begins the compiler's line of output, which goes on with the code's digest and the code, in hex."""

MLP, SETS, CONTINUOUS = "mlp", "sets", "continuous"
"""The libraries. Each is compiled when it is first needed, and most users need one."""
_PURPOSES = {MLP: "", SETS: " for sets and boards", CONTINUOUS: " for SAC, TD3 and their kin"}

loaded: dict[str, tuple[str, bytes]] = {}
"""By library, the file name and the object code of those that this process runs."""
_sent: dict[str, bytes] = {}


@functools.cache
def kernel(name: str, n_arguments: int, library: str = MLP) -> Callable[..., int]:
    """Return an entry point of a library. It takes ints and structs' addresses, and releases the GIL."""
    prototype = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * n_arguments)
    with _LOADING:
        return prototype(engine(library).get_function_address(f"vecmask_{name}"))


def target_machine() -> Any:
    """Return LLVM's description of this processor."""
    from llvmlite import binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(*_processor(), opt=3, codemodel="jitdefault", jit=True)


def _processor() -> tuple[str, str]:
    from llvmlite import binding as llvm

    features = ""
    with suppress(RuntimeError):  # LLVM cannot list them on every system. The name then implies them.
        features = llvm.get_host_cpu_features().flatten()
    return llvm.get_host_cpu_name(), features


@functools.cache
def engine(library: str) -> Any:
    """Return what owns the memory that a library runs from. The first call loads it, or compiles it."""
    from llvmlite import binding as llvm

    machine = target_machine()
    module = llvm.parse_assembly("")
    module.triple = machine.triple
    name = _file_name(library)
    code = _sent.get(name) or _object_code(library)
    loaded[library] = name, code
    compiler = llvm.create_mcjit_compiler(module, machine)
    compiler.add_object_file(llvm.ObjectFileRef.from_data(code))
    compiler.finalize_object()
    return compiler


def load_like(trainers: dict[str, tuple[str, bytes]]) -> None:
    """Load what is `loaded` on another machine: that very code if it fits this processor, or else our own."""
    _sent.update(trainers.values())
    with _LOADING:
        for library in trainers:
            engine(library)


def _object_code(library: str = MLP) -> bytes:
    name = _file_name(library)
    obstacles: list[str] = []
    for candidate in cache.folders():
        try:
            folder = cache.private_folder(candidate)
            return cache.read(folder / name) or _compile_into(folder / name, library, obstacles)
        except OSError as error:
            obstacles.append(str(error))
    fix = "Set NUMBA_CACHE_DIR to a folder that only you can write to"
    return _compile(
        library, f"as at every start, since no folder can keep them ({'; '.join(obstacles)}). {fix}"
    )


def _compile_into(path: Path, library: str, obstacles: list[str]) -> bytes:
    """Compile into the cache, while other processes wait. `obstacles` say why no better folder would do."""
    from filelock import FileLock

    with FileLock(path.with_name("kernels.lock")):
        code = cache.read(path)
        if code is None:
            reasons = f" ({'; '.join(obstacles)})" if obstacles else ""
            code = _compile(library, f"once for this installation, into {path.parent}{reasons}")
            with suppress(OSError):
                cache.write(path, code)
        return code


def _file_name(library: str = MLP) -> str:
    """Return a name that changes with anything that would change the machine code."""
    import llvmlite

    digest = hashlib.sha256(repr((llvmlite.__version__, sys.platform, _processor())).encode())
    for file in sorted([*_HERE.glob("*arguments.py"), *_HERE.glob("source/*.py")]):
        digest.update(file.read_bytes())
    return f"kernels-{library}-{digest.hexdigest()[:20]}.bin"


def _compile(library: str, when: str) -> bytes:
    announcement = f"Compiling vecmask's kernels{_PURPOSES[library]}, {when}. This takes some seconds."
    print(announcement, file=sys.stderr, flush=True)
    # Whatever the user has set for their own Python or numba code must not change ours.
    environ = {
        name: value
        for name, value in os.environ.items()
        if name in _FINDS_THE_STANDARD_LIBRARY or not name.startswith(("PYTHON", "NUMBA_", "LLVMLITE_"))
    }
    options = ["-S", "-P"]
    if sys.dont_write_bytecode:
        options.append("-B")
    try:
        packages = [f"{name}={_folder_with(name)}" for name in ("numba", "llvmlite", "numpy")]
        packages.append(f"vecmask={_HERE.parents[1]}")
        command = [sys.executable, *options, str(_LAUNCHER), library, *packages]
        done = subprocess.run(
            command, env=environ, cwd=_LAUNCHER.parent, stdin=subprocess.DEVNULL, capture_output=True
        )
    except (OSError, ImportError) as error:
        raise _failure(str(error)) from None
    # A wrapper around the interpreter, or a preloaded library, may print too.
    reply = re.search(rf"^{REPLY} ([0-9a-f]+) ([0-9a-f]+)", done.stdout.decode("latin-1"), re.MULTILINE)
    if reply and len(reply[2]) % 2 == 0:
        code = bytes.fromhex(reply[2])
        if hashlib.sha256(code).hexdigest() == reply[1]:
            return code
    errors = done.stderr.decode(errors="replace").strip()[-1000:]
    raise _failure(errors or f"{sys.executable} ended with the status {done.returncode}, and gave no code.")


def _folder_with(package: str) -> Path:
    """Return where a package is installed. A module of the user's that has its name does not count."""
    import importlib.metadata
    import importlib.util

    for distribution in importlib.metadata.distributions(name=package):
        file = Path(str(distribution.locate_file(f"{package}/__init__.py")))
        if file.is_file():
            return file.absolute().parents[1]
    spec = importlib.util.find_spec(package)  # An editable installation has its files elsewhere.
    if spec is None or spec.origin is None:
        raise ImportError(f"{package} is not installed.")
    return Path(spec.origin).absolute().parents[1]


def _failure(details: str) -> CompileError:
    fix = "Reinstall numba, or train with --learner stock."
    return CompileError(f"vecmask's kernels could not be compiled. {fix}\n{details}")
