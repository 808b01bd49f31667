"""The report's tables as text."""

from vecmask.display.output import say
from vecmask.display.scores import aligned
from vecmask.results.groups import Group, baseline_rows, measures_of


def show_rankings(rankings: dict[str, list[Group]]) -> None:
    for title, groups in rankings.items():
        names = measures_of(groups)
        table = [["", *names, "mean of"]]
        for group in groups:
            remarks = [group.basis, f"+ {len(group.unfinished)} unfinished" if group.unfinished else ""]
            remarks.append(group.stop_reasons and f"(ended by {group.stop_reasons})")
            remarks.append(group.flaws and f"({group.flaws})")
            cells = (str(group.measures.get(name, "")) for name in names)
            table.append([group.label, *cells, " ".join(filter(None, remarks))])
        for baseline in baseline_rows(groups):
            cells = (str(baseline.measures.get(name, "")) for name in names)
            basis = f"{baseline.basis} ({baseline.flaws})" if baseline.flaws else baseline.basis
            table.append([f"baseline {baseline.label}", *cells, basis])
        say(f"{title}, by {groups[0].objective}, with 95% intervals", "bold")
        for number, line in enumerate(aligned(table)):
            say(f"  {line}", "" if number else "dim")
        for group in groups:
            if group.diagnoses:
                say(f"  diagnosed in {group.label}: {group.diagnoses}", "yellow")
