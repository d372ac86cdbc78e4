"""Reading a net's prototxt, keeping the line on which each layer starts."""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from google.protobuf import text_format

from ..errors import ModelError
from . import caffe_pb2
from .files import FilePath, read_file

_LAYER_START = re.compile(r"""[^#"']*\blayer\s*(?:[:{<#]|$)""")
_LONGEST_QUOTE = 300


@dataclass(frozen=True)
class Prototxt:
    net: Any  # a NetParameter
    source: str
    layer_lines: list[int]

    def place(self, index: int) -> str:
        """How messages name the layer at `index`."""
        layer, line = self.net.layer[index], self.layer_lines[index]
        return f"{self.source}{f':{line}' if line else ''}: layer {layer.name!r} ({layer.type})"


def read_prototxt(path: FilePath) -> Prototxt:
    # Comments come in every encoding, and only they may hold bytes that are not UTF-8.
    text = read_file(path).decode(errors="replace")
    if "\0" in text:
        raise ModelError(f"{path}: is not a UTF-8 prototxt; is it a weight file, or saved as UTF-16?")
    return parse_prototxt(text, str(path))


def parse_prototxt(text: str, source: str) -> Prototxt:
    net = caffe_pb2.NetParameter()
    layer_lines: list[int] = []

    def lines() -> Iterator[str]:
        """The parser reports no positions, but it pulls lines one at a time: watch the layers appear."""
        start = 0
        for number, line in enumerate(io.StringIO(text.removeprefix("\ufeff"), newline=None), 1):
            start = number if _LAYER_START.match(line) else start
            yield line.rstrip("\n")
            layer_lines.extend([start or number] * (len(net.layer) - len(layer_lines)))

    try:
        text_format.ParseLines(lines(), net)  # type: ignore[attr-defined]  # public, but missing from the stubs
    except text_format.ParseError as error:
        cause = re.sub(r"^\d+:\d+ : ", "", str(error))
        if len(cause) > 2 * _LONGEST_QUOTE:
            cause = f"{cause[:_LONGEST_QUOTE]} ... {cause[-_LONGEST_QUOTE:]}"
        raise ModelError(f"{source}:{error.GetLine() or 1}: {cause}") from None
    return Prototxt(net, source, layer_lines)
