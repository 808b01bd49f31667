"""The commands. This is the only place that prints errors and exits."""

import gc


def main(command: str | None = None) -> None:
    """Run `vecmask`, or one of its commands as the whole program, as train.py does."""
    # Starting up makes many objects and little garbage. Collecting less often saves a tenth of its time.
    gc.set_threshold(50_000)
    # Imported late: each worker imports the script that started it, and needs none of this.
    from vecmask.cli.app import run

    try:
        run(command)
    finally:
        gc.freeze()  # The collection at exit would walk through all of torch.
