NO_TRANSITION = "no_transition"
