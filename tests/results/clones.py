import json
import shutil
from contextlib import contextmanager

import numpy as np

from tests.helpers import record_of
from vecmask.run.folder import RunFolder


def clone(trained, logs, score, status="finished", setting="", **record):
    number = len(list(logs.glob("*/*"))) + 1
    folder, record = logs / "ppo_mask" / f"Doors_{number}", {"seed": number} | record
    shutil.copytree(trained, folder)
    np.savez(folder / "evaluations.npz", timesteps=[256, 512], results=[[0], [score]])
    own = {key: value for key, value in record_of(folder).items() if key not in ("score", "held_out")}
    (folder / "run.json").write_text(json.dumps(own | {"status": status} | record))
    with (folder / "Doors/config.yml").open("a") as file:
        file.write(setting)
    return folder


@contextmanager
def held(path):
    """Hold a run's lock, as the process that trains it does."""
    lock = RunFolder.at(path).hold()
    try:
        yield
    finally:
        lock.release()
