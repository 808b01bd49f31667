"""Where the compiled kernels are kept. A script that prints the real object file is the compiler."""

import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

import pytest

from tests.helpers import ROOT, check, run, text_of
from vecmask.errors import CompileError
from vecmask.kernels import library

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the stand-in is a shell script")


class Machine:
    """An installation, a home and a temporary folder, all empty."""

    def __init__(self, root, monkeypatch):
        self.root, self.code, self.name = root, library._object_code(), library._file_name()
        self.installation, self.home, self.temporary = (root / name for name in ("site", "home", "tmp"))
        self.temporary.mkdir()
        (root / "code").write_bytes(self.code)
        self.compile_with(f"cat {root}/code")
        monkeypatch.setattr(sys, "executable", str(root / "compiler"))
        monkeypatch.setattr(library, "_HERE", self.installation)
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


def test_a_temporary_folder_of_another_user_is_not_used(machine, monkeypatch, capsys):
    block(machine.installation, machine.home)
    user = os.getuid() + 1
    monkeypatch.setattr(os, "getuid", lambda: user)
    assert library._object_code() == machine.code
    assert machine.cached_in == []
    assert "no folder is writable. Set NUMBA_CACHE_DIR" in capsys.readouterr().err


def test_numba_cache_dir_names_the_place_and_no_setting_of_numbas_reaches_the_compiler(machine, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(machine.root / "volume"))
    machine.compile_with(f"env | grep ^NUMBA_; cat {machine.root}/code")
    assert library._object_code() == machine.code
    assert machine.cached_in == ["volume/vecmask"]


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:-1] + b"?"])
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


def test_preflight_refuses_a_run_whose_kernels_fail_to_compile_and_stock_still_works(machine, monkeypatch):
    machine.compile_with("exit 1")
    monkeypatch.setattr(library, "engine", library.engine.__wrapped__)
    library.kernel.cache_clear()
    words = "--algo ppo_mask --env tests.toys:Doors --vec-env dummy"
    assert "--learner: vecmask's kernels could not be compiled" in text_of(check(words).problems)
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
