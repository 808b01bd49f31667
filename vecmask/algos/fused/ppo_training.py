"""TRANSITION."""

from vecmask.algos.fused.update import epochs_in, last_loss, record_update, undone_on_error, update_of

__all__ = ["epochs_in", "last_loss", "record_update", "undone_on_error", "update_of"]
