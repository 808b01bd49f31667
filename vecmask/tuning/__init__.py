"""Studies and seed sweeps.

The driver, which is the command's own process, decides what to train and alone talks to the study's storage.
Each trial or seed is a `Job`, which an executor sends down the same path as any run.
"""
