"""Where a run's time has gone."""

from vecmask.run.record import ACTIVITIES
from vecmask.run.upgrade import Record


def summary_of(totals: dict[str, float]) -> Record:
    """The totals in the form of run.json."""
    seconds = {name: round(totals.get(name, 0.0), 3) for name in ACTIVITIES}
    return {"time": seconds, "legal_share": totals["legal"] / totals["flags"] if "flags" in totals else None}
