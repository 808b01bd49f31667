"""Without a Docker engine: replay the Dockerfile in a clean Debian root, and run a job in it. As root:

debootstrap --variant=minbase --include=python3,python3-venv,ca-certificates bookworm BASE
python -m benchmarks.docker_replay BASE [--build-arg NAME=VALUE]... [--bind HOST_PATH]...

The job runs as the image's user and as process 1, on a read-only root, with a 64 MB /dev/shm, no home and
no terminal. It is stopped with SIGTERM, resumed to its end, started once more, and played. Each start has a
new /dev/shm, so only the volume lasts. Proxy and PIP_ variables reach the build, and `--bind` lends it files,
such as a folder of wheels.
"""

import argparse
import json
import os
import shlex
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from string import Template

import psutil

from benchmarks.report import ROOT, print_table

JOB = "--algo ppo_mask --env Taxi-v4"


@dataclass
class Stage:
    root: Path
    variables: dict = field(default_factory=lambda: {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin"})
    settings: dict = field(default_factory=lambda: {"WORKDIR": "/", "USER": "0:0"})

    def start(self, words, mounts=(), variables=(), **options):
        root = self.root
        assigned = [f"{key}={value}" for key, value in (dict(variables) | self.variables).items()]
        inside = [
            "chroot",
            f"--userspec={self.settings['USER']}",
            root,
            "env",
            "-i",
            "-C",
            self.settings["WORKDIR"],
        ]
        steps = [
            ["mount", "--bind", root, root],
            ["mount", "-t", "proc", "proc", root / "proc"],
            ["mount", "--bind", "/dev", root / "dev"],
            ["mount", "-t", "tmpfs", "-o", "size=64m", "shm", root / "dev/shm"],
            *mounts,
            ["exec", *inside, *assigned, *words],
        ]
        script = " && ".join(shlex.join(map(str, step)) for step in steps)
        command = ["unshare", "--mount", "--pid", "--fork", "sh", "-c", script]
        return psutil.Popen(command, stdin=subprocess.DEVNULL, text=True, **options)


def copy(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["cp", "-a", source, target], check=True)


def build(base, scratch, arguments, binds):
    stages, stage = {}, None
    lent = {
        key: value for key, value in os.environ.items() if key.startswith("PIP_") or "proxy" in key.lower()
    }
    for line in (ROOT / "Dockerfile").read_text().replace("\\\n", " ").splitlines():
        verb, _, rest = line.partition(" ")
        words = [] if verb == "#" else shlex.split(rest)
        if verb == "FROM":
            stage = stages[words[-1]] = Stage(scratch / str(len(stages)))
            copy(base, stage.root)
        elif stage is None or not words:
            continue
        elif verb in ("ARG", "ENV"):
            for key, value in (word.split("=", 1) for word in words):
                stage.variables[key] = arguments.get(key, Template(value).substitute(stage.variables))
        elif verb == "COPY":
            source = stages[words.pop(0).removeprefix("--from=")].root if "--from" in rest else ROOT
            for name in words[:-1]:
                target = Path(stage.settings["WORKDIR"], words[-1], name * words[-1].endswith("/"))
                copy(source / name.lstrip("/"), stage.root / target.relative_to("/"))
        elif verb == "RUN":
            mounts = [["mount", "--bind", "--mkdir", path, stage.root / path.lstrip("/")] for path in binds]
            assert stage.start(["sh", "-c", rest], mounts, lent).wait() == 0, line
        else:
            stage.settings[verb] = rest
            (stage.root / stage.settings["WORKDIR"].lstrip("/")).mkdir(exist_ok=True)
    return stage


def try_out(image):
    volume = image.root / image.settings["VOLUME"].lstrip("/")
    mounts = [["mount", "--bind", volume, volume], ["mount", "-o", "remount,bind,ro", image.root]]

    def run(what, words, stop_at=None):
        said = ""
        command = [*json.loads(image.settings["ENTRYPOINT"]), *words.split()]
        job = image.start(command, mounts, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        for line in job.stdout:
            said += line
            if stop_at and stop_at in line:
                job.children()[0].terminate()
                stop_at = None
        print(said)
        return {"start": what, "exit code": job.wait(), "compiles": said.count("Compiling")}

    train = f"train {JOB} -params n_envs:4 --resume --name"
    print_table(
        [
            run("first, until SIGTERM", f"{train} job", stop_at="evaluation at"),
            run("resumed", f"{train} job"),
            run("once it has finished", f"{train} job"),
            run("another run", f"{train} other -n 4096"),
            run("enjoy", f"enjoy {JOB} --exp-id 1 --no-render --n-episodes 200"),
        ]
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base", type=Path)
    parser.add_argument("--build-arg", action="append", default=[])
    parser.add_argument("--bind", action="append", default=[])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        try_out(
            build(args.base, Path(folder), dict(pair.split("=", 1) for pair in args.build_arg), args.bind)
        )
