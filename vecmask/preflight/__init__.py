"""Check a `RunConfig` before anything is started or written, and fill in its `Plan`. Start at `stages.py`."""
