"""Without a Docker engine: build the Dockerfile with buildah, and run a job in it with podman.

debootstrap --variant=minbase --include=python3,python3-venv,ca-certificates bookworm BASE
python -m benchmarks.image BASE [OPTIONS OF BUILDAH BUILD]

Each start has a read-only root, no network, no terminal, and limits on its CPUs and memory. Only the volume
lasts. The job is stopped with SIGTERM, resumed, started once more and played, and then a study runs.
"""

import argparse
import subprocess
import uuid

from benchmarks.report import ROOT, print_table

JOB = "--algo ppo_mask --env Taxi-v4"
LIMITS = "--read-only --network none --cpus 1.5 --memory 2g"


def call(*words):
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def build(name, base, options):
    container = call("buildah", "from", "scratch")
    call("buildah", "add", container, base, "/")
    call("buildah", "commit", "--rm", container, f"{name}-base")
    call(
        "buildah", "build", "--build-arg", f"BASE_IMAGE=localhost/{name}-base", "--tag", name, *options, ROOT
    )


def start(name, what, words, stop_at=None):
    command = f"podman run --rm --name {name} --volume {name}:/job/logs {LIMITS} localhost/{name} {words}"
    job = subprocess.Popen(command.split(), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    said = ""
    for line in job.stdout:
        said += line
        if stop_at and stop_at in line:
            call("podman", "stop", name)
            stop_at = None
    print(said)
    return {"start": what, "exit code": job.wait(), "compiles": said.count("Compiling")}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base")
    args, options = parser.parse_known_args()
    name = f"vecmask-{uuid.uuid4().hex[:8]}"
    train = f"train {JOB} -params n_envs:4 --resume --name job"
    try:
        build(name, args.base, options)
        rows = [
            start(name, "first, until SIGTERM", train, stop_at="evaluation at"),
            start(name, "resumed", train),
            start(name, "once it has finished", train),
            start(name, "enjoy", f"enjoy {JOB} --no-render --n-episodes 200"),
            start(name, "a study", f"train {JOB} -optimize --n-trials 2 --n-jobs 2 --trial-seeds 2 -n 4096"),
        ]
    finally:
        subprocess.run(["podman", "volume", "rm", "--force", name], check=False)
        subprocess.run(["podman", "rmi", "--force", name, f"{name}-base"], check=False)
    print_table(rows)


if __name__ == "__main__":
    main()
