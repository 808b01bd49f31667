"""Where the compiled kernels are kept. A script that prints the real object file is the compiler."""

import hashlib
import multiprocessing
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from tests.helpers import ROOT, check, run, text_of
from vecmask.errors import CompileError
from vecmask.kernels import cache, library

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the stand-in is a shell script")


class Machine:
    """An installation, a home and a temporary folder, all empty."""

    def __init__(self, root, monkeypatch):
        self.root, self.code, self.name = root, library._object_code(), library._file_name()
        self.installation, self.home, self.temporary = (root / name for name in ("site", "home", "tmp"))
        self.temporary.mkdir()
        self.temporary.chmod(0o1777)
        digest = hashlib.sha256(self.code).hexdigest()
        (root / "code").write_text(f"\n{library.REPLY} {digest} {self.code.hex()}\n")
        self.compile_with(f"cat {root}/code")
        monkeypatch.setattr(sys, "executable", str(root / "compiler"))
        monkeypatch.setattr(cache, "_IN_THE_INSTALLATION", self.installation / "__pycache__")
        monkeypatch.setattr(library, "_file_name", lambda library: self.name)
        monkeypatch.setattr(tempfile, "tempdir", str(self.temporary))
        monkeypatch.setenv("HOME", str(self.home))
        for variable in ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME"):
            monkeypatch.delenv(variable, raising=False)

    def compile_with(self, command):
        (self.root / "compiler").write_text(f"#!/bin/sh\necho >> {self.root}/runs\n{command}\n")
        (self.root / "compiler").chmod(0o755)

    @property
    def compilations(self):
        return len((self.root / "runs").read_text())

    @property
    def cached_in(self):
        return [str(file.parent.relative_to(self.root)) for file in self.root.rglob(self.name)]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)


def block(*folders):
    """A file in a folder's place, since permissions would not stop root."""
    for folder in folders:
        folder.touch()


def test_it_is_compiled_once_into_the_installation_and_announced(machine, capsys):
    assert library._object_code() == machine.code
    assert f"once for this installation, into {machine.installation}" in capsys.readouterr().err
    assert library._object_code() == machine.code
    assert (machine.compilations, machine.cached_in) == (1, ["site/__pycache__"])
    assert capsys.readouterr() == ("", "")


def test_of_several_processes_one_compiles_and_all_get_the_code(machine):
    machine.compile_with(f"sleep 0.2; cat {machine.root}/code")

    def load():
        os._exit(library._object_code() != machine.code)

    processes = [multiprocessing.get_context("fork").Process(target=load) for _ in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert ([process.exitcode for process in processes], machine.compilations) == ([0] * 4, 1)


def test_a_read_only_installation_uses_the_home(machine):
    block(machine.installation)
    assert library._object_code() == library._object_code() == machine.code
    assert (machine.compilations, machine.cached_in) == (1, ["home/.cache/vecmask"])


@pytest.mark.parametrize("home", ["read-only", "unknown"])
def test_with_no_home_either_it_uses_a_private_temporary_folder(machine, monkeypatch, home):
    def unknown():
        raise RuntimeError("Could not determine home directory.")

    block(machine.installation, machine.home)
    if home == "unknown":
        monkeypatch.setattr(Path, "home", unknown)
    assert library._object_code() == library._object_code() == machine.code
    assert (machine.compilations, machine.cached_in) == (1, [f"tmp/vecmask-{os.getuid()}"])
    assert (machine.root / machine.cached_in[0]).stat().st_mode & 0o77 == 0


def give_away(path, monkeypatch):
    """Only root can, so for anyone else the file system's answer is changed."""
    if os.geteuid() == 0:
        os.lchown(path, 4321, 4321)
        return
    lstat, inode = Path.lstat, path.lstat().st_ino

    def as_anothers(self):
        status = lstat(self)
        return os.stat_result((*status[:4], 4321, *status[5:])) if status.st_ino == inode else status

    monkeypatch.setattr(Path, "lstat", as_anothers)


def plant(machine, folder):
    """A whole file, with other code than the compiler's."""
    cache.write(cache.private_folder(folder) / machine.name, b"planted")
    return folder / machine.name


@pytest.mark.parametrize("change", [0o020, 0o002, "owner"])
@pytest.mark.parametrize("height", range(4), ids=["file", "its folder", "the named folder", "above that"])
def test_code_that_another_user_could_have_written_is_not_loaded(
    machine, monkeypatch, capsys, height, change
):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(machine.root / "volume" / "cache"))
    file = plant(machine, machine.root / "volume" / "cache" / "vecmask")
    assert library._object_code() == b"planted"
    path = [file, *file.parents][height]
    if change == "owner":
        give_away(path, monkeypatch)
    else:
        path.chmod(path.stat().st_mode | change)
    assert library._object_code() == machine.code
    if path != file:
        assert str(path) in capsys.readouterr().err
        assert library._object_code() == machine.code
        assert machine.compilations == 1


def test_a_link_in_the_place_of_the_file_is_neither_followed_nor_written_through(machine):
    elsewhere = plant(machine, machine.root / "elsewhere")
    (cache.private_folder(machine.installation / "__pycache__") / machine.name).symlink_to(elsewhere)
    assert library._object_code() == library._object_code() == machine.code
    assert (machine.compilations, cache.read(elsewhere)) == (1, b"planted")


def test_a_linked_folder_counts_as_the_one_that_it_leads_to(machine, monkeypatch):
    plant(machine, machine.root / "disk" / "cache" / "vecmask")
    (machine.root / "link").symlink_to(machine.root / "disk" / "cache")
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(machine.root / "link"))
    assert library._object_code() == b"planted"
    (machine.root / "disk").chmod(0o777)
    assert library._object_code() == machine.code


@pytest.mark.parametrize("kind", ["folder", "link", "open folder"])
def test_a_temporary_folder_that_is_not_this_users_alone_is_not_used(machine, monkeypatch, capsys, kind):
    block(machine.installation, machine.home)
    folder = machine.temporary / f"vecmask-{os.getuid()}"
    if kind == "link":
        folder.symlink_to(plant(machine, machine.root / "elsewhere").parent)
    else:
        plant(machine, folder)
    if kind == "open folder":
        folder.chmod(0o1777)
    else:
        give_away(folder, monkeypatch)
    assert library._object_code() == machine.code
    said = capsys.readouterr().err
    assert str(folder) in said
    assert "Set NUMBA_CACHE_DIR to a folder that only you can write to" in said


def test_under_any_umask_what_it_makes_is_private_and_so_is_used_again(machine, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(machine.root / "volume" / "logs" / ".cache"))
    umask = os.umask(0)
    try:
        assert library._object_code() == library._object_code() == machine.code
    finally:
        os.umask(umask)
    assert (machine.compilations, machine.cached_in) == (1, ["volume/logs/.cache/vecmask"])


def test_text_around_the_compilers_reply_does_not_reach_the_cache(machine):
    machine.compile_with(f"printf Welcome; cat {machine.root}/code; echo Goodbye")
    assert library._object_code() == library._object_code() == machine.code
    assert machine.compilations == 1


@pytest.mark.parametrize("command", ["echo Welcome", "head -c 1001 CODE", "head -c 1002 CODE"])
def test_a_compiler_that_ends_well_without_the_whole_code_has_failed(machine, command):
    machine.compile_with(command.replace("CODE", f"{machine.root}/code"))
    with pytest.raises(CompileError, match="gave no code"):
        library._object_code()
    assert machine.cached_in == []


ODD_PYTHON = {
    "sitecustomize.py": "import atexit; print('Hi', flush=True); atexit.register(print, 'Bye')",
    "numba.py": "raise SystemExit('a script of that name')",
    "unittest.py": "raise SystemExit('a script of that name')",
    "cffi.py": "raise SystemExit('a script of that name')",
    "extension.py": "def init(): raise SystemExit('an extension of numba')",
    "extension-1.dist-info/METADATA": "Name: extension\nVersion: 1",
    "extension-1.dist-info/entry_points.txt": "[numba_extensions]\ninit = extension:init",
    ".numba_config.yaml": "disable_jit: 1",
}
ADVANTAGES = """
import numpy as np
from vecmask.kernels import arguments, library
zeros = {name: np.zeros((2, 1), "f") for name in ("values", "episode_starts", "advantages")}
zeros |= {name: np.zeros(1, "f") for name in ("last_values", "last_starts")}
gae = arguments.Gae(rewards=np.ones((2, 1), "f"), gamma=0.5, gae_lambda=1.0, **zeros)
library.kernel("estimate_advantages", 1)(gae.address)
print(gae.advantages.tolist())
"""


@pytest.mark.slow
def test_nothing_in_the_users_python_reaches_the_real_compiler(tmp_path):
    for name, text in ODD_PYTHON.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    # A copy with one small kernel, which takes a fraction of the time.
    copy = shutil.copytree(
        ROOT / "vecmask", tmp_path / "vecmask", ignore=shutil.ignore_patterns("__pycache__")
    )
    with (copy / "kernels/source/compiler.py").open("a") as source:
        source.write("ENTRY_POINTS[MLP] = (ppo.estimate_advantages,)")
    variables = {
        "PYTHONPATH": str(tmp_path),
        "PYTHONWARNINGS": "error",
        "PYTHONOPTIMIZE": "2",
        "NUMBA_DISABLE_JIT": "1",
        "NUMBA_CACHE_DIR": str(tmp_path / "cache"),
    }
    runs = [run("-c", [ADVANTAGES], cwd=tmp_path, env=os.environ | variables) for _ in range(2)]
    assert [done.stdout for done in runs] == ["Hi\n[[1.5], [1.0]]\nBye\n"] * 2, runs[0].stderr
    assert [done.stderr.count("Compiling") for done in runs] == [1, 0]


def test_numba_cache_dir_names_the_place_and_no_setting_of_numbas_reaches_the_compiler(machine, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(machine.root / "volume"))
    machine.compile_with(f"env | grep ^NUMBA_ || cat {machine.root}/code")
    assert library._object_code() == machine.code
    assert machine.cached_in == ["volume/vecmask"]


def poisoned(data):
    """With text before the code, under a digest of both alone."""
    return hashlib.sha256(b"Hi\n" + data[32:]).digest() + b"Hi\n" + data[32:]


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:-1] + b"?", poisoned]
)
def test_a_damaged_file_is_compiled_anew(machine, damage):
    library._object_code()
    file = machine.installation / "__pycache__" / machine.name
    file.write_bytes(damage(file.read_bytes()))
    assert library._object_code() == library._object_code() == machine.code
    assert machine.compilations == 2


def test_a_failure_gives_its_cause_and_a_way_out_and_caches_nothing(machine):
    machine.compile_with("echo half; echo no LLVM here >&2; exit 1")
    with pytest.raises(CompileError, match=r"--learner stock.\nno LLVM here"):
        library._object_code()
    assert (machine.compilations, machine.cached_in) == (1, [])


def test_another_processor_gets_another_file(monkeypatch):
    name = library._file_name()
    monkeypatch.setattr(library, "_processor", lambda: ("another", ""))
    assert library._file_name() != name


@pytest.mark.slow
def test_preflight_refuses_a_run_whose_kernels_fail_to_compile_and_stock_still_works(machine, monkeypatch):
    machine.compile_with("exit 1")
    monkeypatch.setattr(library, "engine", library.engine.__wrapped__)
    library.kernel.cache_clear()
    words = "--algo ppo_mask --env tests.toys:Doors --vec-env dummy"
    assert text_of(check(words).problems, "cannot-compile").startswith("--learner: ")
    assert check(words, "--learner stock").problems == []


LOADED = "sorted({'llvmlite', 'numba', 'torch'} & set(sys.modules))"


@pytest.mark.slow
@pytest.mark.parametrize(("words", "code"), [("--help", 0), ("--env NoSuchEnv-v0", 2), ("--rollouts x", 2)])
def test_help_and_a_refusal_load_no_compiler(words, code):
    script = f"import atexit, sys; atexit.register(lambda: print({LOADED}))\n"
    script += "import vecmask.cli; vecmask.cli.main('train')"
    done = run(["-c", script], words)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (code, "[]")


@pytest.mark.slow
def test_only_a_worker_that_acts_loads_the_kernels_and_nobody_loads_numba(tmp_path):
    (tmp_path / "main.py").write_text(
        "import sys\nfrom tests.toys import Doors\nimport vecmask\n"
        f"class Mine(Doors):\n    def loaded(self): return {LOADED}\n"
        "if __name__ == '__main__':\n"
        "    model = vecmask.MaskablePPO('MlpPolicy', vecmask.MaskedSubprocVecEnv([Mine]), n_steps=64)\n"
        "    for model.rollouts in ('lockstep', 'auto'):\n"
        "        print(*model.learn(64).env.env_method('loaded'))\n"
        f"    print({LOADED})"
    )
    done = run(tmp_path / "main.py", env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert done.stdout.splitlines() == ["[]", "['llvmlite']", "['llvmlite', 'torch']"], done.stderr
