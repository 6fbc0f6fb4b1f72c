"""The kinds of figure that reports are made of."""

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from fedasr.report.page import Picture
from fedasr.result import pareto_front

# Okabe and Ito's palette, which stays distinct under color blindness.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")
_GRAY = "#55606e"
_STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 10,
    "legend.frameon": False,
    "svg.hashsalt": "fedasr",
    "text.parse_math": False,
}
_LONGEST_LABEL = 40
_MOST_CLASSES_ANNOTATED = 15


@dataclass(frozen=True)
class Estimate:
    label: str
    value: float
    low: float
    high: float
    group: str
    """Estimates of a group share a color and a legend entry."""


@dataclass(frozen=True)
class TradeoffPoint:
    label: str
    wer: float
    wer_interval: tuple[float, float]
    accuracy: float
    accuracy_interval: tuple[float, float]


def intervals(
    name: str, title: str, estimates: Sequence[Estimate], chance: float, axis: str
) -> Picture:
    labels = list(dict.fromkeys(estimate.label for estimate in estimates))
    groups = list(dict.fromkeys(estimate.group for estimate in estimates))
    with _drawing(6.2, 1.5 + 0.25 * len(estimates)) as axes:
        for estimate in estimates:
            beside = [e for e in estimates if e.label == estimate.label]
            offset = (beside.index(estimate) - (len(beside) - 1) / 2) * 0.7 / len(beside)
            y, color = labels.index(estimate.label) + offset, _color(groups.index(estimate.group))
            axes.plot([estimate.low, estimate.high], [y, y], color=color)
            axes.plot(estimate.value, y, "o", color=color, label=estimate.group, clip_on=False)
        axes.axvline(chance, color=_GRAY, linestyle=":", label="chance")
        axes.set_yticks(range(len(labels)), map(_short, labels))
        axes.set(xlim=(0, 1), ylim=(len(labels) - 0.5, -0.5), xlabel=axis)
        _legend(axes)
        return _picture(name, title, axes)


def confusion(name: str, title: str, classes: Sequence[str], counts: Sequence[Any]) -> Picture:
    """Shaded by each true class's share. A class without targets has no row."""
    matrix = np.array(counts)
    rows = np.flatnonzero(matrix.sum(1))
    shares = matrix[rows] / matrix[rows].sum(1, keepdims=True)
    side = min(3.2 + 0.22 * len(classes), 14)
    with _drawing(side, side) as axes:
        axes.pcolormesh(shares, cmap="Blues", vmin=0, vmax=1)
        labels = [_short(label) for label in classes]
        axes.set_xticks(np.arange(len(labels)) + 0.5, labels, rotation=45, ha="right")
        axes.set_yticks(np.arange(len(rows)) + 0.5, [labels[row] for row in rows])
        axes.set(xlabel="Predicted", ylabel="True", ylim=(len(rows), 0))
        if len(classes) <= _MOST_CLASSES_ANNOTATED:
            for (y, x), count in np.ndenumerate(matrix[rows]):
                color = "white" if shares[y, x] > 0.55 else "black"
                axes.text(x + 0.5, y + 0.5, count, ha="center", va="center", color=color)
        return _picture(name, title, axes)


def roc(name: str, title: str, curves: Mapping[str, Sequence[tuple[float, float]]]) -> Picture:
    with _drawing(4.4, 4.0 + 0.08 * len(curves)) as axes:
        for number, (label, points) in enumerate(curves.items()):
            axes.plot(*np.transpose(points), label=_short(label), clip_on=False, **_line(number))
        axes.plot([0, 1], [0, 1], color=_GRAY, linestyle=":", label="chance")
        axes.set(
            xlim=(0, 1), ylim=(0, 1), xlabel="False positive rate", ylabel="True positive rate"
        )
        _legend(axes)
        return _picture(name, title, axes)


def lines(
    name: str,
    title: str,
    series: Mapping[str, Mapping[Any, float]],
    chance: float,
    axis: str,
    levels: Mapping[str, float] | None = None,
) -> Picture:
    """Balanced accuracy along named steps. A series' level is drawn as a dashed line."""
    steps = list(dict.fromkeys(step for values in series.values() for step in values))
    with _drawing(max(5.6, 0.3 * len(steps)), 4.2) as axes:
        for number, (label, values) in enumerate(series.items()):
            positions = [steps.index(step) for step in values]
            style = {"marker": "o", "markersize": 4, "clip_on": False, **_line(number)}
            axes.plot(positions, list(values.values()), label=_short(label), **style)
            if levels:
                axes.axhline(levels[label], color=_color(number), linestyle="--", linewidth=1)
        axes.axhline(chance, color=_GRAY, linestyle=":", label="chance")
        slanted = {"rotation": 45, "ha": "right"} if isinstance(steps[0], str) else {}
        axes.set_xticks(range(len(steps)), map(str, steps), **slanted)
        axes.set(ylim=(0, 1.02), xlabel=axis, ylabel="Balanced accuracy")
        _legend(axes)
        return _picture(name, title, axes)


def tradeoff(
    name: str, title: str, points: Sequence[TradeoffPoint], chance: float, untrained: float
) -> Picture:
    """Leakage against WER. The axis is logarithmic, as a ruined model is far from the rest."""
    pairs = [(100 * max(point.wer, 0.001), point.accuracy) for point in points]
    front = sorted(pair for pair, on in zip(pairs, pareto_front(pairs), strict=True) if on)
    with _drawing(7.0, 4.4 + 0.11 * len(points)) as axes:
        axes.step(*np.transpose(front), where="post", color="black", lw=1, label="Pareto front")
        for number, (point, (x, y)) in enumerate(zip(points, pairs, strict=True)):
            color, marker = _color(number), "osD^"[number // len(COLORS) % 4]
            axes.plot(100 * np.array(point.wer_interval), [y, y], color=color, alpha=0.3)
            axes.plot([x, x], point.accuracy_interval, color=color, alpha=0.3)
            axes.plot(x, y, marker, color=color, label=_short(point.label), zorder=3)
        axes.axhline(chance, color=_GRAY, linestyle=":", label="chance")
        axes.axvline(100 * untrained, color=_GRAY, linestyle="--", lw=1, label="no training")
        axes.set(xscale="log", xlabel="WER (%)", ylabel="Best attack", ylim=(None, 1.02))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(_sparse_tick)
        _legend(axes)
        return _picture(name, title, axes)


@contextmanager
def _drawing(width: float, height: float) -> Iterator[Any]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        # A class name in a script that the font lacks still shows in the tables.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield Figure(figsize=(width, height), layout="constrained").subplots()


def _picture(name: str, title: str, axes: Any) -> Picture:
    axes.figure.suptitle(title, fontsize=11, x=0.01, ha="left", wrap=True)
    svg = io.BytesIO()
    axes.figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return Picture(name, title, svg.getvalue())


def _legend(axes: Any) -> None:
    entries = {line.get_label(): line for line in axes.lines if line.get_label()[:6] != "_child"}
    columns = 2 if max(map(len, entries)) > 16 else 3
    axes.figure.legend(entries.values(), entries, loc="outside lower center", ncols=columns)


def _color(number: int) -> str:
    return COLORS[number % len(COLORS)]


def _line(number: int) -> dict[str, str]:
    return {"color": _color(number), "linestyle": ("-", "-.")[number // len(COLORS) % 2]}


def _sparse_tick(value: float, position: int) -> str:
    """On a logarithmic axis, 80 and 90 would run into 100."""
    label = f"{value:g}"
    return "" if label.rstrip("0") in ("8", "9") else label


def _short(label: str) -> str:
    return label if len(label) <= _LONGEST_LABEL else label[: _LONGEST_LABEL - 3] + "..."
