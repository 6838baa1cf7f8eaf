"""The study's results, as tables."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from benchmarks.harness import header, row
from benchmarks.operations.cases import Case

Result = Outcome = dict[str, Any]
Results = dict[tuple[str, str], Result]
GOAL = 2.0
FIGURES = {"bound": "bound {:.1f}", "imputation_error": "error {:.3f}"}
LEGEND = """\
Times are the seconds of a whole process, and in brackets of the operation alone. Speed is the
fastest peer's time over ours. A check is our verdict, and then that peer's distance from our fixed
effects and group sd, in our standard errors. Any other figure is ours / the peer's."""


class Speed(NamedTuple):
    """`is_floor` says that the peer was stopped, so that the true ratio is higher."""

    ratio: float
    is_floor: bool

    def __str__(self) -> str:
        return f"{'over ' * self.is_floor}{self.ratio:.{1 if self.ratio >= 0.95 else 2}f}x"


def fastest(result: Result) -> tuple[str, Outcome] | None:
    timed = [x for x in result["peers"].items() if x[1]["status"] in ("finished", "stopped")]
    return min(timed, key=lambda peer: peer[1]["seconds"], default=None)


def speed(result: Result, interface: str) -> Speed | None:
    ours, peer = result["ours"][interface], fastest(result)
    if peer is None or ours["status"] != "finished":
        return None
    return Speed(peer[1]["seconds"] / ours["seconds"], peer[1]["status"] == "stopped")


def seconds(outcome: Outcome) -> str:
    if outcome["status"] in ("absent", "failed"):
        return outcome["status"]
    inside = f" ({outcome['inside']:.2f})" if "inside" in outcome else ""
    return f"{'over ' * (outcome['status'] == 'stopped')}{outcome['seconds']:.1f}{inside}"


def line(result: Result) -> str:
    """Describe every process of a result, and not only the fastest peer's."""
    parts = [
        " ".join(filter(None, [name, seconds(each), _check(each, each, {}), each.get("error")]))
        for name, each in (result["ours"] | result["peers"]).items()
    ]
    return f"{result['case']}, {result['size']}: {'; '.join(parts)}"


def tables(results: Results, cases: Sequence[Case], sizes: Sequence[str]) -> str:
    """Return a table for each section, the gaps, the distant peers, and whatever did not run."""
    cases = [case for case in cases if any((case.name, size) in results for size in sizes)]
    shown = [results[key] for key in ((c.name, s) for c in cases for s in sizes) if key in results]
    lines = [LEGEND]
    for section in dict.fromkeys(case.section for case in cases):
        lines += _section(results, [case for case in cases if case.section == section], sizes)
    lines += ["", f"### Gaps: a speed below {GOAL:g}x", "", *(_gaps(shown) or ["None."])]
    if distant := list(_distant(shown)):
        lines += ["", "### Peers more than a standard error from us", "", *distant]
    if troubles := list(dict.fromkeys(_troubles(shown))):
        lines += ["", "### Failed or absent", "", *troubles]
    return "\n".join(lines)


def _section(results: Results, cases: list[Case], sizes: Sequence[str]) -> Iterator[str]:
    columns = ["Operation", "Through"]
    for size in sizes:
        columns += [f"{size.capitalize()}: rows", "Ours", "Fastest peer", "Speed", "Check"]
    yield from ["", f"### {cases[0].section}", "", header(*columns)]
    for case in cases:
        found = [results.get((case.name, size)) for size in sizes]
        for interface in dict.fromkeys(name for each in found if each for name in each["ours"]):
            yield row(case.name, interface, *(x for r in found for x in _cells(r, interface)))
    if notes := dict.fromkeys(case.note for case in cases if case.note):
        yield ""
    for note in notes:
        yield f"- {', '.join(f'`{case.name}`' for case in cases if case.note == note)}: {note}"


def _cells(result: Result | None, interface: str) -> list[str]:
    if result is None or interface not in result["ours"]:
        return [""] * 5
    ours, (name, peer) = result["ours"][interface], fastest(result) or ("", {})
    others = ", ".join(f"{name} {seconds(each)}" for name, each in result["peers"].items())
    against = f"{name} {seconds(peer)}" if peer else others or "none"
    figures = {"log_likelihood": "log L {:.2f}"} if result["case"] == "deep evaluate" else {}
    ratio = str(speed(result, interface) or "")
    return [result["input"], seconds(ours), against, ratio, _check(ours, peer, FIGURES | figures)]


def _check(ours: Outcome, peer: Outcome, figures: dict[str, str]) -> str:
    parts = [ours.get("verdict", "")]
    parts.append(", ".join(f"{gap:.2f}" for gap in peer.get("distance", {}).values()))
    if "effective_draws" in peer:
        parts.append(f"{peer['effective_draws']:.0f} effective draws")
    for name, form in figures.items():
        if name in ours:
            theirs = f" / {form.format(peer[name]).split()[-1]}" if name in peer else ""
            parts.append(form.format(ours[name]) + theirs)
    return "; ".join(filter(None, parts))


def _gaps(results: list[Result]) -> list[str]:
    gaps = [
        (ratio, result, interface)
        for result in results
        for interface in result["ours"]
        if (ratio := speed(result, interface)) and ratio.ratio < GOAL
    ]
    columns = ["Speed", "Operation", "Size", "Through", "Ours", "Fastest peer", "Check"]
    rows = []
    for ratio, result, interface in sorted(gaps, key=lambda gap: gap[0]):
        _, ours, peer, _, check = _cells(result, interface)
        rows.append(row(ratio, result["case"], result["size"], interface, ours, peer, check))
    return rows and [header(*columns), *rows]


def _distant(results: list[Result]) -> Iterator[str]:
    for result in results:
        worst = {
            name: max(x.get("distance", {}).values(), default=0)
            for name, x in result["peers"].items()
        }
        if far := [f"{name} {gap:.1f}" for name, gap in worst.items() if gap > 1]:
            yield f"- `{result['case']}`, {result['size']}: {', '.join(far)}"


def _troubles(results: list[Result]) -> Iterator[str]:
    for result in results:
        where = f"- `{result['case']}`, {result['size']}"
        for name, each in (result["ours"] | result["peers"]).items():
            if each["status"] == "absent":
                yield f"- {name} is not installed."
            elif each["status"] == "failed":
                yield f"{where}, {name} failed: {each['error']}"
            elif each["status"] == "stopped" and name in result["ours"]:
                yield f"{where}, {name} was stopped after {each['seconds']:.0f} s."
