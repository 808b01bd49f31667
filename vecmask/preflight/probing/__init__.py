"""What runs in the probe's own process, beside the env. Start at `host.py`.

`checked_env.py` judges what a single env returns, `openings.py` finds what decides an instance, `tries.py`
tries the user's instances and rules, and `games.py` sees how a game's agents relate.
"""
