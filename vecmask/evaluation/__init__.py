"""Play outside training: who plays, on which instances, and what the scores show."""
