"""The example notebook, in a real kernel, and then the stop button."""

import os
import re
import signal

import nbformat
import pytest
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell

from tests.helpers import ROOT, record_of, run

pytestmark = pytest.mark.slow

BEFORE_EXPORT = """
from tests.api.test_training import process_state

before = process_state()
"""
AFTER_EXPORT = "print(process_state() == before)"
ENDLESS = """
import threading
from stable_baselines3.common.callbacks import BaseCallback

class Announce(BaseCallback):
    def _on_step(self):
        if self.n_calls == 300:
            print("under way", flush=True)
        return True

threads = threading.active_count()
endless = {"params": {"callback": Announce()}, "n_timesteps": 1e9, "name": "endless", "resume": True}
vecmask.train("ppo_mask", Machine, **endless)
"""
AFTERWARDS = """
import multiprocessing
stopped = vecmask.list_runs()[-1]
print(stopped.name, stopped.status, multiprocessing.active_children(), threading.active_count() - threads)
endless["params"]["time_limit"] = "0.1s"
print(vecmask.train("ppo_mask", Machine, **endless) == stopped, stopped.status)
"""


class PressesStop(NotebookClient):
    def output(self, outs, msg, display_id, cell_index):
        if "under way" in msg["content"].get("text", ""):
            os.killpg(self.km.provisioner.pgid, signal.SIGINT)  # As Jupyter does.
        return super().output(outs, msg, display_id, cell_index)


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    folder, book = tmp_path_factory.mktemp("notebook"), nbformat.read(ROOT / "examples/notebook.ipynb", 4)
    stopped = new_code_cell(ENDLESS, metadata={"tags": ["raises-exception"]})
    assert "vecmask.export" in book.cells[-1].source
    book.cells.insert(-1, new_code_cell(BEFORE_EXPORT))
    book.cells += [new_code_cell(AFTER_EXPORT), stopped, new_code_cell(AFTERWARDS)]
    PressesStop(book, timeout=280).execute(cwd=folder, env=os.environ | {"PYTHONPATH": str(ROOT)})
    return folder, [cell.outputs for cell in book.cells if cell.cell_type == "code"]


def text_in(outputs):
    return "".join(one.get("text") or one.get("data", {}).get("text/plain", "") for one in outputs)


def test_an_env_and_a_rule_from_a_cell_train_in_workers_under_one_bar(notebook):
    folder, outputs = notebook
    record = record_of(folder / "logs/ppo_mask/Machine_1")
    assert (record["plan"]["rollouts"], record["extended_from"]) == ("workers", [20_000])
    (bar,) = [one for one in outputs[1] if one.output_type == "display_data"]
    assert re.search(r"100% +20,\d+ steps", bar.data["text/plain"])
    assert "final model beats __main__.shortest_first" in text_in(outputs[2])
    assert sorted(re.findall(r"\d", text_in(outputs[3]).partition("]")[0])) == list("01234567")
    assert re.search(r"1 +learning_rate 0.003 .*\n +2 +learning_rate 1e-05", text_in(outputs[4]))
    assert [(folder / name).stat().st_size > 0 for name in ("report.html", "machine.onnx")] == [True] * 2
    assert not [one for cell in outputs for one in cell if one.get("name") == "stderr"]


def test_the_first_export_of_a_process_leaves_no_thread_and_no_variable(notebook):
    *_, after_export, _, _ = notebook[1]
    assert text_in(after_export) == "True\n"


def test_the_stop_button_saves_the_run_and_leaves_the_kernel_as_it_was(notebook):
    *_, stopped, afterwards = notebook[1]
    assert stopped[-1].ename == "KeyboardInterrupt"
    assert "make the same call with resume=True" in text_in(stopped)
    assert "endless interrupted [] 0" in text_in(afterwards)
    assert "True finished" in text_in(afterwards)


def test_the_shell_says_why_it_cannot_play_such_a_run(notebook):
    done = run("-m vecmask enjoy", notebook[0] / "logs/ppo_mask/Machine_1", "--no-render")
    assert done.returncode == 2
    assert "Machine was defined in a notebook or a script" in done.stderr
