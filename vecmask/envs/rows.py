"""Rows that are not transitions.

A VecEnv must return a row for every slot, even for an agent that is absent or an env whose worker was just
rebuilt. Such a row has `info["no_transition"] = True`: its action was not taken and its reward is made up.
"""

NO_TRANSITION = "no_transition"
