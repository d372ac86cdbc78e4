"""What the two drawings share: safe labels, a layer's window, and running Graphviz."""

import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pydot

from ..errors import EngineError, ModelError
from ..process.files import FilePath, write_file
from .tables import printable

DIRECTIONS = ("LR", "RL", "TB", "BT")
CONVOLUTIONS = ("Convolution", "Deconvolution", "ConvolutionDepthwise", "DepthwiseConvolution")
# Graphviz reads backslash codes and HTML entities even between quotes.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})


def direction(rankdir: str) -> str:
    if rankdir.upper() not in DIRECTIONS:
        raise ModelError(f"rankdir is {rankdir!r}; it must be one of {', '.join(DIRECTIONS)}")
    return rankdir.upper()


def window_of(settings: Any) -> dict[str, Sequence[int]]:
    window = {}
    for field, default in (("kernel_size", 1), ("stride", 1), ("pad", 0)):
        sides = [f"{field.removesuffix('_size')}_{side}" for side in "hw"]
        given = getattr(settings, field)
        sizes = [given] if isinstance(given, int) else given or [default]
        if any(map(settings.HasField, sides)):
            sizes = [getattr(settings, side) for side in sides]
        window[field] = sizes
    return window


def quoted(*lines: str) -> str:
    """A DOT string that shows exactly these lines, with unprintable characters spelt out."""
    return '"' + "\\n".join(printable(line).translate(_ESCAPES) for line in lines) + '"'


def render(graph: pydot.Dot, ext: str) -> bytes:
    source = graph.to_string().encode()
    if ext == "raw":
        return source
    # pydot's own `create` prints Graphviz's complaints and then asserts.
    try:
        done = subprocess.run(["dot", f"-T{ext}"], input=source, capture_output=True)
    except OSError as error:
        raise EngineError(
            f"Graphviz's `dot` cannot be run: {error.strerror}; install Graphviz (the package is `graphviz` in apt, "
            'conda and Homebrew), or ask for the format "raw"'
        ) from None
    if done.returncode:
        raise ModelError(f"Graphviz cannot draw this net as {ext!r}: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout


def save(graph: pydot.Dot, filename: FilePath) -> None:
    extension = Path(filename).suffix[1:].lower()
    if not extension:
        raise ModelError(f"{filename}: needs an extension that names the format, such as .png, .svg or .pdf")
    write_file(filename, render(graph, extension))
