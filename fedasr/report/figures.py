"""The kinds of figure that reports are made of."""

import io
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.artist import setp
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator, PercentFormatter

from fedasr.errors import printable
from fedasr.report.page import Picture
from fedasr.results.defenses import pareto_front

# Okabe and Ito's palette, which stays distinct under color blindness.
_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")
ACCURACY = "Balanced accuracy"
_GRAY = "#55606e"
_STYLE: Any = {
    "axes.prop_cycle": cycler(linestyle=["-", "-."]) * cycler(color=_COLORS),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 10,
    "legend.frameon": False,
    # Publishers refuse the default, Type 3 fonts.
    "pdf.fonttype": 42,
    "svg.hashsalt": "fedasr",
    "text.parse_math": False,
}
_UNDATED = {"svg": {"Date": None, "Creator": None}, "pdf": {"CreationDate": None, "Creator": None}}
_MARKERS = "osD^v<>PX*ph8"
_LONGEST_LABEL = 40
# What a legend takes, in inches.
_LETTER, _KEY, _LINE = 0.085, 0.75, 0.21
_WIDEST_LINEAR_RANGE = 5
_MOST_CLASSES_ANNOTATED = 15

Series = Mapping[str, Mapping[Any, float]]
Levels = Mapping[str, float]


class Estimate(NamedTuple):
    label: str
    value: float
    interval: tuple[float, float]
    group: str


class Tradeoff(NamedTuple):
    label: str
    wer: float
    wer_interval: tuple[float, float]
    accuracy: float
    accuracy_interval: tuple[float, float]


def intervals(
    name: str, title: str, estimates: Sequence[Estimate], chance: float, axis: str = ACCURACY
) -> Picture:
    labels = list(dict.fromkeys(estimate.label for estimate in estimates))
    groups = list(dict.fromkeys(estimate.group for estimate in estimates))
    with _drawing(6.2, 1.2 + 0.25 * len(estimates)) as axes:
        for estimate in estimates:
            beside = [e for e in estimates if e.label == estimate.label]
            offset = (beside.index(estimate) - (len(beside) - 1) / 2) * 0.7 / len(beside)
            y, color = labels.index(estimate.label) + offset, f"C{groups.index(estimate.group)}"
            axes.plot(estimate.interval, [y, y], "-", color=color)
            axes.plot(estimate.value, y, "o", color=color, label=estimate.group, clip_on=False)
        axes.axvline(chance, color=_GRAY, linestyle=":", label="chance")
        axes.set_yticks(range(len(labels)), map(_short, labels))
        axes.set(xlim=(0, 1), ylim=(len(labels) - 0.5, -0.5), xlabel=axis)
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
    with _drawing(4.4, 3.9) as axes:
        for label, points in curves.items():
            axes.plot(*np.transpose(points), label=label, clip_on=False)
        axes.plot([0, 1], [0, 1], color=_GRAY, linestyle=":", label="chance")
        axes.set(xlabel="False positive rate", ylabel="True positive rate")
        axes.set(xlim=(0, 1), ylim=(0, 1))
        return _picture(name, title, axes)


def lines(
    name: str, title: str, series: Series, levels: Levels, axis: str, measure: str = ACCURACY
) -> Picture:
    """Steps are names or whole numbers. A level with the name of a series takes its color."""
    names = {step for values in series.values() for step in values if isinstance(step, str)}
    colors = {label: f"C{number}" for number, label in enumerate(series)}
    with _drawing(max(6.2, 0.3 * len(names)), 3.6) as axes:
        for number, (label, level) in enumerate(levels.items()):
            color, dashes = colors.get(label, _GRAY), "--" if number else ":"
            axes.axhline(level, color=color, linestyle=dashes, lw=1, label=label)
        for (label, values), marker in zip(series.items(), cycle(_MARKERS)):
            axes.plot(list(values), list(values.values()), marker=marker, label=label, ms=4)
        if names:
            setp(axes.get_xticklabels(), rotation=45, ha="right")
        else:
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        top = 1 if measure == ACCURACY else max(axes.dataLim.ymax, 0.01)
        axes.set(ylim=(0, 1.05 * top), xlabel=axis, ylabel=measure)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        return _picture(name, title, axes)


def tradeoff(
    name: str, title: str, points: Sequence[Tradeoff], chance: float, untrained: float, metric: str
) -> Picture:
    def percent(rate: float) -> float:
        return 100 * max(rate, 0.001)

    pairs = [(percent(point.wer), point.accuracy) for point in points]
    front = sorted(pair for pair, on in zip(pairs, pareto_front(pairs), strict=True) if on)
    with _drawing(7.0, 4.2) as axes:
        axes.step(*np.transpose(front), where="post", color="black", lw=1, label="Pareto front")
        for number, (point, (x, y)) in enumerate(zip(points, pairs, strict=True)):
            color, marker = f"C{number}", _MARKERS[number % len(_MARKERS)]
            axes.plot(list(map(percent, point.wer_interval)), [y, y], "-", color=color, alpha=0.3)
            axes.plot([x, x], point.accuracy_interval, "-", color=color, alpha=0.3)
            axes.plot(x, y, marker, color=color, label=point.label, zorder=3)
        axes.axhline(chance, color=_GRAY, linestyle=":", label="chance")
        axes.axvline(percent(untrained), color=_GRAY, linestyle="--", lw=1, label="no training")
        _scale_rates(axes)
        axes.set(xlabel=f"{metric} (%)", ylabel=ACCURACY, ylim=(None, 1.02))
        return _picture(name, title, axes)


def spectrograms(name: str, panels: Mapping[str, np.ndarray]) -> Picture:
    """Side by side. Each is (band, frame), with a frame every 10 ms."""
    with _drawing(9, 2.8, ncols=len(panels), sharey=True) as row:
        for axes, (title, levels) in zip(row, panels.items(), strict=True):
            extent = (0, levels.shape[1] / 100, 0, len(levels))
            axes.imshow(levels, origin="lower", aspect="auto", cmap="magma", extent=extent)
            axes.set(title=title, xlabel="Seconds")
        row[0].set_ylabel("Mel band")
        return Picture(name, f"Spectrograms. {'; '.join(panels)}.", partial(_render, row[0].figure))


def _scale_rates(axes: Any) -> None:
    """Logarithmic where a ruined model is far from the rest."""
    low, high = axes.dataLim.intervalx
    if high <= _WIDEST_LINEAR_RANGE * low:
        axes.xaxis.set_major_locator(MaxNLocator(8, steps=[1, 2, 5, 10]))
    else:
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 1e4 * low else (1,)))
        axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter("{x:g}")


@contextmanager
def _styled() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        # A class name in a script that the font lacks still shows in the tables.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


@contextmanager
def _drawing(width: float, height: float, **grid: Any) -> Iterator[Any]:
    """The height is without the legend."""
    with _styled():
        yield Figure(figsize=(width, height), layout="constrained").subplots(**grid)


def _picture(name: str, title: str, axes: Any) -> Picture:
    axes.figure.suptitle(printable(title), fontsize=11, x=0.01, ha="left", wrap=True)
    if axes.lines:
        _legend(axes)
    return Picture(name, title, partial(_render, axes.figure))


def _render(figure: Figure, kind: str) -> bytes:
    content = io.BytesIO()
    with _styled():
        figure.savefig(content, format=kind, metadata=_UNDATED[kind])
        # Laying out is most of the work, and serves every format.
        figure.set_layout_engine(None)
    return content.getvalue()


def _legend(axes: Any) -> None:
    """Below the axes, with every label whole. The figure grows to hold it."""
    figure = axes.figure
    width, height = figure.get_size_inches()
    entries = {line.get_label(): line for line in axes.lines if line.get_label()[:6] != "_child"}
    labels = [textwrap.wrap(printable(label), int((width - _KEY) / _LETTER)) for label in entries]
    longest = max(len(line) for label in labels for line in label)
    columns = max(int(width / (_KEY + _LETTER * longest)), 1)
    texts = ["\n".join(label) for label in labels]
    figure.legend(entries.values(), texts, loc="outside lower center", ncols=columns)
    figure.set_figheight(height + _LINE * np.ceil(sum(map(len, labels)) / columns))


def _short(label: str) -> str:
    """Long names tend to differ at their ends."""
    label, half = printable(label), (_LONGEST_LABEL - 3) // 2
    return label if len(label) <= _LONGEST_LABEL else f"{label[:half]}...{label[-half:]}"
