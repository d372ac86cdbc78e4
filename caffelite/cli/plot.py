"""`caffelite plot`: the loss and the test scores in a training log, ours or Caffe's."""

import argparse
import io
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from ..errors import DataError, EngineError
from ..proto.files import read_file, write_file
from .flags import Parser

_NUMBER = r"([-+]?(?:\d[\d.]*(?:e[-+]?\d+)?|nan|inf))"
_LOSS = re.compile(rf"Iteration (\d+)(?: \(.*\))?, loss = {_NUMBER}")
_TESTING = re.compile(r"Iteration (\d+), Testing net \(#(\d+)\)")
_SCORE = re.compile(rf"Test net output #\d+: (.+?) = {_NUMBER}( \(\* )?")

Curves = dict[str, dict[int, float]]


def configure(parser: Parser) -> None:
    parser.add_argument("log", help="what `caffelite train` or `caffe train` wrote to standard error")
    parser.add_argument("picture", help="a .png, .svg or .pdf file to write")


def read_curves(lines: Iterable[str]) -> tuple[Curves, Curves]:
    """The losses and the other scores, by iteration. A resumed run replaces what it repeats."""
    losses: Curves = defaultdict(dict)
    scores: Curves = defaultdict(dict)
    iteration, net = 0, "test"
    for line in lines:
        if found := _LOSS.search(line):
            losses["train loss"][int(found[1])] = float(found[2])
        elif found := _TESTING.search(line):
            iteration, net = int(found[1]), "test" if found[2] == "0" else f"test #{found[2]}"
        elif found := _SCORE.search(line):
            (losses if found[3] else scores)[f"{net} {found[1]}"][iteration] = float(found[2])
    return losses, scores


def run(options: argparse.Namespace) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise EngineError(
            'plotting needs Matplotlib: install the plot extra (in a clone: pip install ".[plot]")'
        ) from None
    losses, scores = read_curves(read_file(options.log).decode(errors="replace").splitlines())
    panels = {title: curves for title, curves in (("Loss", losses), ("Test scores", scores)) if curves}
    if not panels:
        raise DataError(f"{options.log}: has no line such as 'Iteration 100, loss = 0.5'; save the log with 2> FILE")
    figure, kind = (
        Figure(figsize=(5 * len(panels), 3.4), layout="constrained"),
        Path(options.picture).suffix[1:].lower(),
    )
    if kind not in ("png", "svg", "pdf"):
        raise DataError(f"{options.picture}: the name must end in .png, .svg or .pdf")
    for axes, (title, curves) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items()):
        for name, points in curves.items():
            style = {"linewidth": 1} if name == "train loss" else {"marker": "o", "markersize": 3}
            axes.plot(*zip(*sorted(points.items())), label=f"{name} (last {points[max(points)]:.4g})", **style)
        axes.set(title=title, xlabel="Iteration")
        axes.grid(alpha=0.3)
        for label in axes.legend().get_texts():
            label.set_parse_math(False)
    picture = io.BytesIO()
    figure.savefig(picture, format=kind, dpi=110)
    write_file(options.picture, picture.getbuffer())
