"""Why a run is not learning: `sampling` gathers `evidence`, `checks` judge it, and `session` says when."""
