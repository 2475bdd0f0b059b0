"""Tables and a chart from the rounds' figures."""

import os
import platform
import re
import sys
import sysconfig
from importlib.metadata import version
from pathlib import Path
from statistics import median

from .measure import Figures
from .works import HEADLINES, WORKS, Goal, Work

Rounds = dict[str, list[Figures]]  # By side.
Results = dict[str, Rounds]  # By work.

DOCS = Path(__file__).parent.parent / "docs"
_LIBRARIES = ["trio", "psycopg", "psycopg-pool", "asyncpg", "uvloop", "SQLAlchemy", "pypgoutput"]


def ratios(work: Work, rounds: Rounds, goal: Goal) -> list[float]:
    pairs = zip(rounds[goal.side], rounds[goal.peer], strict=True)
    return [ours[work.figure] / theirs[work.figure] for ours, theirs in pairs]


def _title(work: Work, goal: Goal) -> str:
    return work.title + goal.side.removeprefix("gpool")


def _spread(found: list[float], digits: int = 2) -> str:
    return f"{min(found):.{digits}f} to {max(found):.{digits}f}" if len(found) > 1 else ""


def _goal_row(work: Work, rounds: Rounds, goal: Goal) -> list[str]:
    found = ratios(work, rounds, goal)
    ratio, sign = median(found), 1 if work.figure == "rate" else -1
    row = [_title(work, goal), goal.peer, f"**{ratio:.2f}**", _spread(found)]
    if goal.floor is None or goal.aim is None:
        return [*row, "", "", ""]
    verdict = "**floor missed**" if sign * ratio < sign * goal.floor else "floor met"
    verdict = "aim met" if sign * ratio >= sign * goal.aim else verdict
    bound = "" if sign > 0 else "at most "
    return [*row, f"{bound}{goal.floor:g}", f"{goal.aim:g}", verdict]


def _side_row(work: Work, side: str, rounds: list[Figures]) -> list[str]:
    def cell(figure: str, scale: float) -> str:
        if figure not in rounds[0]:
            return ""
        value = median(each[figure] for each in rounds) * scale
        return (
            f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"
        )

    times = [cell(figure, 1e6) for figure in ("cpu", "p50", "p99")]
    return [work.title, side, cell("rate", 1), *times, cell("bytes", 1 / 1024)]


def _table(head: str, rows: list[list[str]]) -> str:
    lines = [head.split("|"), ["---"] * len(head.split("|")), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def tables(results: Results) -> str:
    goals, sides = [], []
    for name, rounds in results.items():
        work = WORKS[name]
        goals += [_goal_row(work, rounds, g) for g in work.goals if {g.side, g.peer} <= set(rounds)]
        rows = [_side_row(work, side, figures) for side, figures in rounds.items()]
        sides += [rows[0], *(["", *row[1:]] for row in rows[1:])]
    return "\n\n".join(
        [
            _table("Work|Against|Ratio|Range|Floor|Aim|Verdict", goals),
            _table("Work|Side|Per second|Client CPU, µs|p50, µs|p99, µs|KiB", sides),
        ]
    )


def comparison(results: Results, commit: str) -> str:
    """Return a table of each side's figures now, over those of the same side at `commit`."""
    rows = []
    for name, rounds in results.items():
        work = WORKS[name]
        for side in filter(rounds.__contains__, work.sides):
            pairs = list(zip(rounds[side], rounds[f"{side} at {commit}"], strict=True))
            row = [work.title, side, work.figure]
            for figure in (work.figure, "cpu"):
                found = [now[figure] / then[figure] for now, then in pairs if figure in now]
                row += [f"{median(found):.2f}", _spread(found)] if found else ["", ""]
            rows.append(row)
    return _table(f"Work|Side|Figure|Now over {commit}|Range|Client CPU|Range", rows)


def python_is_optimised() -> bool:
    """Debian builds its Python with a profile in steps of its own, which leave no such flag."""
    flagged = "--enable-optimizations" in (sysconfig.get_config_var("CONFIG_ARGS") or "")
    return flagged or (sys.base_prefix == "/usr" and Path("/etc/debian_version").exists())


def _machine(server: str, rounds: int, seconds: float) -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    libraries = ", ".join(f"{name} {version(name)}" for name in _LIBRARIES)
    return (
        f"Medians of {rounds} rounds of {seconds:g} s on {os.cpu_count()} cores "
        f"({model[1] if model else platform.machine()}, {platform.system()}), which the client and "
        "the server share. Memory, and sides that appear in no ratio, are measured once. "
        f"PostgreSQL {server}, Python {platform.python_version()} with profile-guided "
        f"optimisation, {libraries}."
    )


def _chart(results: Results) -> None:
    from matplotlib.figure import Figure

    works = [WORKS[name] for name in results]
    bars = [
        (f"{_title(work, goal)}\nagainst {goal.peer}", ratios(work, rounds, goal), goal.floor)
        for work, rounds in zip(works, results.values(), strict=True)
        for goal in work.goals
        if work.figure == "rate" and goal.floor is not None
    ]
    figure = Figure(figsize=(8, 1 + 0.42 * len(bars)), layout="constrained")
    axes = figure.subplots()
    for at, (_, found, floor) in enumerate(bars):
        ratio = median(found)
        spread = [[ratio - min(found)], [max(found) - ratio]]
        axes.barh(at, ratio, xerr=spread, color="#5b9bd5", ecolor="#333", capsize=2)
        axes.vlines(floor, at - 0.4, at + 0.4, color="#c0392b", label="" if at else "floor")
        axes.text(0.05, at, f"{ratio:.2f}", va="center", fontweight="bold")
    axes.set_yticks(range(len(bars)), [label for label, *_ in bars], fontsize=8)
    axes.axvline(1, color="#333", linewidth=0.7, linestyle=":", label="the peer")
    axes.set_xlabel("gpool's rate over the peer's: median and range")
    axes.invert_yaxis()
    axes.legend()
    figure.savefig(DOCS / "performance.png", dpi=110)


def _headlines(results: Results) -> str:
    rows = []
    for name, side in HEADLINES:
        work = WORKS[name]
        goal = next(goal for goal in work.goals if goal.side == side)
        found = ratios(work, results[name], goal)
        rows.append([_title(work, goal), goal.peer, f"{median(found):.1f}", _spread(found, 1)])
    return _table("Work|Against|Median|Range", rows)


def _replace_figures(page: Path, figures: str) -> None:
    mark = "<!-- written by the benchmark -->"
    before, _, after = page.read_text(encoding="utf-8").split(mark)
    page.write_text(f"{before}{mark}\n\n{figures}\n\n{mark}{after}", encoding="utf-8")


def publish(results: Results, server: str, rounds: int, seconds: float) -> None:
    """Replace the figures in the README and in docs/performance.md, and its chart."""
    _replace_figures(DOCS.parent / "README.md", _headlines(results))
    machine = _machine(server, rounds, seconds)
    _replace_figures(DOCS / "performance.md", f"{machine}\n\n{tables(results)}")
    _chart(results)
