"""A run on disk: its folder, its record, its models and its checkpoints. Start at `run.py`."""
