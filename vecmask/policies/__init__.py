"""Networks and masked distributions, in torch."""
