"""TRANSITION."""

from vecmask.algos.fused.nets import FusedQNetwork

unsupported_reasons = FusedQNetwork.unsupported_reasons
