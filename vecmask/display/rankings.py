"""The report's tables as text."""

from vecmask.display.output import say
from vecmask.display.scores import aligned
from vecmask.results.groups import Group, baseline_rows, measures_of


def show_rankings(rankings: dict[str, list[Group]]) -> None:
    for groups in rankings.values():
        names = measures_of(groups)
        table = [["", *names, "mean of"]]
        for group in groups:
            remarks = [group.basis, f"+ {len(group.unfinished)} unfinished" if group.unfinished else ""]
            remarks.append(group.stop_reasons and f"(ended by {group.stop_reasons})")
            cells = (str(group.measures.get(name, "")) for name in names)
            table.append([group.label, *cells, " ".join(filter(None, remarks))])
        for one in baseline_rows(groups):
            table.append(
                [f"baseline {one.label}", *(str(one.measures.get(name, "")) for name in names), one.basis]
            )
        say(f"{groups[0].runs[0].env}, by {groups[0].objective}, with 95% intervals", "bold")
        for number, line in enumerate(aligned(table)):
            say(f"  {line}", "" if number else "dim")
        for group in groups:
            if group.diagnoses:
                say(f"  diagnosed in {group.label}: {group.diagnoses}", "yellow")
