"""The kernels as machine code: compiled once for an installation, cached, and loaded without numba.

Loading numba and its own cache takes over a second and 50 MB, in the trainer and in every worker. So numba
runs in a process of its own, and the others load only the object file that it leaves.
"""

import ctypes
import hashlib
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from vecmask.errors import CompileError

_HERE = Path(__file__).parent
_DIGEST_BYTES = 32
_LOADING = threading.Lock()
"""`cache` lets two threads each make an engine, and the one that it drops takes its machine code along."""

MLP, SETS = "mlp", "sets"
"""The two libraries. Each is compiled when it is first needed, and most users need one."""

loaded: dict[str, tuple[str, bytes]] = {}
"""By library, the file name and the object code of those that this process runs."""
_sent: dict[str, bytes] = {}


@cache
def kernel(name: str, n_arguments: int, library: str = MLP) -> Callable[..., int]:
    """One of the compiler's entry points. It takes ints and structs' addresses, and releases the GIL."""
    prototype = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * n_arguments)
    with _LOADING:
        return prototype(engine(library).get_function_address(f"vecmask_{name}"))


def target_machine() -> Any:
    """LLVM's description of this processor."""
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


@cache
def engine(library: str) -> Any:
    """Owns the memory that the kernels run from. The first call loads them, or compiles them."""
    from llvmlite import binding as llvm

    machine, module = target_machine(), llvm.parse_assembly("")
    module.triple = machine.triple
    name = _file_name(library)
    loaded[library] = name, (code := _sent.get(name) or _object_code(library))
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
    for folder in cache_folders():
        if code := _read(folder / name):
            return code
    from filelock import FileLock

    for folder in cache_folders():
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(folder / "kernels.lock"):  # Of several processes, one compiles and the rest wait.
                if not (code := _read(folder / name)):
                    code = _compile(library, f"once for this installation, into {folder}")
                    with suppress(OSError):
                        (folder / name).write_bytes(hashlib.sha256(code).digest() + code)
                return code
    return _compile(
        library, "as at every start, since no folder is writable. Set NUMBA_CACHE_DIR to one that is"
    )


def _file_name(library: str = MLP) -> str:
    """It changes with anything that would change the machine code."""
    import llvmlite

    digest = hashlib.sha256(repr((llvmlite.__version__, sys.platform, _processor())).encode())
    for file in (
        _HERE / "structs.py",
        *sorted(_HERE.glob("*arguments.py")),
        *sorted(_HERE.glob("source/*.py")),
    ):
        digest.update(file.read_bytes())
    return f"kernels-{library}-{digest.hexdigest()[:20]}.bin"


def cache_folders() -> Iterator[Path]:
    """The best first. The last is for a read-only installation with no home, as in a container."""
    if named := os.environ.get("NUMBA_CACHE_DIR"):
        yield Path(named, "vecmask")
    else:
        yield _HERE / "__pycache__"
    with suppress(RuntimeError):
        if not named:
            yield Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "vecmask")
    with suppress(OSError):
        user = os.getuid() if hasattr(os, "getuid") else 0
        (folder := Path(tempfile.gettempdir(), f"vecmask-{user}")).mkdir(0o700, exist_ok=True)
        if folder.lstat().st_uid == user:  # Run no code that another user may have put there.
            yield folder


def _read(path: Path) -> bytes | None:
    """None for a file that is missing, damaged or still being written."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    code = content[_DIGEST_BYTES:]
    return code if content[:_DIGEST_BYTES] == hashlib.sha256(code).digest() else None


def _compile(library: str, when: str) -> bytes:
    when = f" for SetPolicy, {when}" if library == SETS else f", {when}"
    print(f"Compiling vecmask's kernels{when}. This takes some seconds.", file=sys.stderr, flush=True)
    # Whatever the user has set for their own numba code must not change ours.
    environ = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    environ["PYTHONPATH"] = os.pathsep.join([str(_HERE.parents[1]), *filter(None, sys.path)])
    command = [sys.executable, "-P", "-m", "vecmask.kernels.source.compiler", library]
    try:
        return subprocess.run(command, env=environ, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        details = getattr(error, "stderr", b"").decode(errors="replace").strip()[-1000:] or error
        fix = "Reinstall numba, or train with --learner stock."
        raise CompileError(f"vecmask's kernels could not be compiled. {fix}\n{details}") from None
