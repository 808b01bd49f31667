"""What the commands do, as functions. They raise errors, and never exit the process."""
