"""What a run leaves on disk, and how it is evaluated, stopped and taken up again."""
