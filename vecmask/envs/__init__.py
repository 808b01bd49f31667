"""How to make one env, as data that can be sent to a worker. Loads no torch."""
