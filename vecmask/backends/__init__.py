"""Where envs run, behind one step contract: `contract.py`. Loads no torch."""
