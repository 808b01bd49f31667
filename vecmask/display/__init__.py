"""What is shown to the user: in a terminal, a log file or a notebook."""
