"""From a Plan to a saved model: the trainer, its callback, stopping, imitation and diagnostics."""
