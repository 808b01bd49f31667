"""Play outside training: the instances, the loop that steps a player through them, and the verdicts."""
