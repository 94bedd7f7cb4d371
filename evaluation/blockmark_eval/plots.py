"""Charts of measured shares, with their confidence intervals."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from blockmark_eval.shares import Share


class Point(NamedTuple):
    x: float
    share: Share
    note: str = ""


Lines = Mapping[str, Sequence[Point]]


def _errors(shares: Sequence[Share]) -> list[list[float]]:
    return [[s.value - s.interval[0] for s in shares], [s.interval[1] - s.value for s in shares]]


def _plain(text: str) -> str:
    """matplotlib reads text between dollar signs as mathematics."""
    return text.replace("$", r"\$")


def line_chart(path: Path, panels: Mapping[str, Lines], x_label: str, y_label: str, columns: int = 3) -> None:
    rows, columns = -(-len(panels) // columns), min(columns, len(panels))
    figure = Figure((1.2 + 3.4 * columns, 1 + 2.7 * rows), layout="constrained")
    grid: Any = figure.subplots(rows, columns, sharey=True, squeeze=False)
    names = list(dict.fromkeys(name for lines in panels.values() for name in lines))
    drawn = {}
    for axes, (title, lines) in zip(grid.flat, panels.items(), strict=False):
        for name, points in lines.items():
            shares, number = [point.share for point in points], names.index(name)
            style = {"color": f"C{number}", "marker": "os^Dv<>PX*"[number % 10], "markersize": 4, "elinewidth": 0.6}
            drawn[name] = axes.errorbar([p.x for p in points], [s.value for s in shares], _errors(shares), **style)
            for point in points:
                offset = {"xytext": (3, -8), "textcoords": "offset points", "size": 7, "color": style["color"]}
                axes.annotate(_plain(point.note), (point.x, point.share.value), **offset)
        axes.set_title(_plain(title), size=10)
        axes.set_ylim(-0.04, 1.04)
        axes.grid(alpha=0.25)
    for axes in grid.flat[len(panels) :]:
        axes.remove()
    figure.supxlabel(x_label, size=10)
    figure.supylabel(y_label, size=10)
    legend: Any = {
        "loc": "outside upper center",
        "ncols": min(len(names), columns + 1),
        "frameon": False,
        "fontsize": 9,
    }
    figure.legend(drawn.values(), map(_plain, drawn), **legend)
    figure.savefig(path, dpi=90)


def bar_chart(path: Path, groups: Mapping[str, Mapping[str, Share]], label: str) -> None:
    """One group of bars for each outer name, and one colour for each inner one."""
    names = list(next(iter(groups.values())))
    figure = Figure((8, 1.4 + len(groups) * (0.15 + 0.14 * len(names))), layout="constrained")
    axes = figure.subplots()
    for number, name in enumerate(names):
        shares = [group[name] for group in groups.values()]
        places = [row + 0.8 * (number + 0.5) / len(names) - 0.4 for row in range(len(groups))]
        axes.barh(places, [s.value for s in shares], 0.8 / len(names), xerr=_errors(shares), label=_plain(name))
    axes.set_yticks(range(len(groups)), map(_plain, groups))
    axes.set(xlim=(0, 1), xlabel=label)
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=90)
