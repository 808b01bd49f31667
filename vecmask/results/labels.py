"""What the report calls each group of runs."""

from collections import Counter
from collections.abc import Sequence

from vecmask.config.differences import brief_labels
from vecmask.errors import printable
from vecmask.redaction import without_passwords
from vecmask.results.summary import RunSummary

_LONGEST_SETTINGS = 70


def labels_of(runs: Sequence[RunSummary]) -> list[str]:
    """Given one run of each of an env's groups. No two labels are the same.

    A name stands alone, unless several groups have it. A group with none goes by its algorithm, and by what
    tells it from that algorithm's other groups.
    """
    labels = {}
    for name, algo in {(run.name, run.algo) for run in runs}:
        peers = [run for run in runs if run.algo == algo and name in (None, run.name)]
        says_algo = name is None or any(run.name == name and run.algo != algo for run in runs)
        settings = brief_labels([run.settings for run in peers], _LONGEST_SETTINGS)
        for run, text in zip(peers, settings, strict=True):
            if run.name == name:
                labels[run.path] = ", ".join(filter(None, [name, algo if says_algo else "", text]))
    texts = [printable(without_passwords(labels[run.path])) for run in runs]
    counts = Counter(texts)
    return [
        text if counts[text] == 1 else f"{text} ({printable(str(run.path))})"
        for run, text in zip(runs, texts, strict=True)
    ]
