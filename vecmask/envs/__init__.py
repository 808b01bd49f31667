"""One env: how it is found, made, wrapped and monitored, in any process. Loads no torch."""
