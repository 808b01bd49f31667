"""Where envs run, behind one step contract: `base.py`. Loads no torch."""
