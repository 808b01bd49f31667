"""How large a config may be. Past these it is refused at once, before it can exhaust time or memory."""

MAX_FILE_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 100_000
"""Counted with every alias expanded."""

MAX_EXPRESSION_CHARACTERS = 10_000

MAX_STORED_DEPTH = 96
"""For a file that vecmask or the zoo wrote. Such a file may have any size, as a `.py` config's values may."""

STORED_MARK = "# Written by vecmask, so the limits on a config's size do not apply.\n"
