"""What a check has found, as run.json has it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Diagnosis:
    """A likely reason why a run is not learning.

    :param check: the name of the function in `checks.py`
    :param what: the evidence
    :param fix: what to try
    :param steps: when it was first found
    :param holds: false if the run was finished and it no longer held
    """

    check: str
    what: str
    fix: str
    steps: int
    holds: bool = True
