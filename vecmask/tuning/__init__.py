"""Studies and sweeps: many runs from one command.

The command's own process is the driver. It asks a source, which is a `Study` or a `Sweep`, what to train, and
it alone talks to the study's storage. Each trial or seed is a `Job`, which an executor sends down the same
path as any run. Read `jobs.py`, then `driver.py`, and then `sweep.py` or `study.py`.
"""
