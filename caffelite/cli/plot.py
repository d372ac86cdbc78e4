"""`caffelite plot`: the loss and the scores in a training log, ours or Caffe's."""

import argparse
import io
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ..errors import DataError, EngineError, logger
from ..process.files import read_file, write_file
from .flags import Parser

_NUMBER = r"([-+]?(?:\d+\.?\d*(?:e[-+]?\d+)?|nan|inf))"
_ITERATION = re.compile(
    rf"Iteration (\d{{1,10}})(?: \([^)]{{0,80}}\))?, (?:loss = {_NUMBER}|Testing net \(#(\d{{1,10}})\))"
)
_OUTPUT = re.compile(rf"(Train|Test) net output #\d+: (.{{1,200}}?) = {_NUMBER}( \(\* )?")
# Logs do not say what an output is, so the panel goes by the names that people give them.
_TITLES = {"Accuracy": re.compile("(?i)acc"), "mAP": re.compile(r"(?i)det\w*_eval|\bmap\b")}
_MOST_CURVES = 10  # in a panel: each has its own colour
_MOST_MARKERS = 60
_LOGARITHMIC_SPAN = 30
_FEWEST_TO_ZOOM = 10

Curves = dict[str, dict[int, float]]


def configure(parser: Parser) -> None:
    parser.add_argument("log", help="what `caffelite train` or `caffe train` wrote to standard error")
    parser.add_argument("picture", help="a .png, .svg or .pdf file to write")


def read_curves(lines: Iterable[str]) -> tuple[Curves, Curves]:
    """The losses and the other scores, by iteration. A later run in the same log replaces all from its start on."""
    losses: Curves = defaultdict(dict)
    scores: Curves = defaultdict(dict)
    iteration, net, seen = 0, "train", Counter[str]()
    for line in lines:
        if found := _ITERATION.search(line):
            for points in [*losses.values(), *scores.values()] if int(found[1]) < iteration else ():
                while points and next(reversed(points)) >= int(found[1]):
                    points.popitem()
            iteration, seen = int(found[1]), Counter()
            net = {None: "train", "0": "test"}.get(found[3], f"test #{found[3]}")
            if found[2]:
                losses["train loss"][iteration] = float(found[2])
        elif (found := _OUTPUT.search(line)) and not (found[1] == "Train" and found[4]):  # that is in the train loss
            element = f"[{seen[found[2]]}]" if seen[found[2]] else ""
            seen[found[2]] += 1
            (losses if found[4] else scores)[f"{net} {found[2]}{element}"][iteration] = float(found[3])
    return _with_points(losses), _with_points(scores)


def _with_points(curves: Curves) -> Curves:
    return {name: curves[name] for name in sorted(curves, key=lambda name: name.startswith("test")) if curves[name]}


def _scale(axes: Any, curves: Sequence[dict[int, float]], may_be_logarithmic: bool) -> None:
    """In a long run the untrained net's values may lie off the edge: they would flatten all the rest."""
    first = int(min(map(len, curves)) >= _FEWEST_TO_ZOOM)
    values = [value for points in curves for at, value in points.items() if at >= first and math.isfinite(value)]
    low, high = min(values, default=0), max(values, default=0)
    if may_be_logarithmic and 0 < _LOGARITHMIC_SPAN * low < high:
        axes.set(yscale="log", ylim=(low / 1.3, high * 1.3))
    elif low < high:
        axes.set_ylim(low - (high - low) / 15, high + (high - low) / 15)


def _draw(axes: Any, title: str, curves: Curves) -> None:
    if len(curves) > _MOST_CURVES:
        logger.warning("%s: only %d of the %d curves are drawn", title, _MOST_CURVES, len(curves))
    # An output with many values must not crowd out the others.
    names = sorted(curves, key=lambda name: name.endswith("]"))[:_MOST_CURVES]
    # The first test curve has the same colour in both panels.
    colours = iter(range(2, _MOST_CURVES + 2))
    firsts = {next((n for n in names if n.startswith(net)), None): at for at, net in enumerate(("train", "test"))}
    for name in names:
        points, colour = curves[name], firsts[name] if name in firsts else next(colours)
        marked = len(points) <= (_MOST_MARKERS if name.startswith("test") else 1)
        style = {"marker": "o" if marked else "", "markersize": 3.5, "linewidth": 1.6 if marked else 1.1}
        axes.plot(*zip(*points.items()), f"C{colour}", label=f"{name} (last {points[max(points)]:.4g})", **style)
    _scale(axes, [curves[name] for name in names], may_be_logarithmic=title == "Loss")
    axes.set_title(title, loc="left", fontweight="bold")
    axes.set_xlabel("Iteration")
    axes.xaxis.get_major_locator().set_params(nbins=5, integer=True)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3)
    for label in axes.legend(loc="best", frameon=False).get_texts():
        label.set_parse_math(False)


def run(options: argparse.Namespace) -> None:
    kind = Path(options.picture).suffix[1:].lower()
    if kind not in ("png", "svg", "pdf"):
        raise DataError(f"{options.picture}: the name must end in .png, .svg or .pdf")
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise EngineError(
            'plotting needs Matplotlib: install the plot extra (in a clone: pip install ".[plot]")'
        ) from None
    losses, scores = read_curves(read_file(options.log).decode(errors="replace").splitlines())
    title = next((title for title, mark in _TITLES.items() if all(mark.search(name) for name in scores)), "Scores")
    panels = {title: curves for title, curves in (("Loss", losses), (title, scores)) if curves}
    if not panels:
        raise DataError(f"{options.log}: has no UTF-8 line such as 'Iteration 100, loss = 0.5'; --log_dir saves a log")
    figure = Figure(figsize=(5 * len(panels), 3.4), layout="constrained")
    for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False, sharex=True)[0], panels.items()):
        _draw(axes, *panel)
    picture = io.BytesIO()
    figure.savefig(picture, format=kind, dpi=130)
    write_file(options.picture, picture.getbuffer())
