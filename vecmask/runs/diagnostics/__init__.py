"""Why a run is not learning: `sampling` gathers the `evidence`, `checks` judge it, and `session` says when."""
