"""How large a config may be. Past these it is refused at once, before it can exhaust time or memory."""

MAX_FILE_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 100_000
"""Counted with every alias expanded."""

MAX_EXPRESSION_CHARACTERS = 10_000
