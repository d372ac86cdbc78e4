"""Reading prototxts, keeping the line on which each layer starts."""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from google.protobuf import text_format

from ..errors import ModelError, did_you_mean
from ..process.files import FilePath, read_file
from ..process.plugins import load_plugins
from . import blocks, caffe_pb2
from .diagnose import impostor
from .scanning import line_past_limit, quote_bare_strings
from .unsupported import explain_field, explain_type

LARGEST_PROTOTXT = 64 << 20
MOST_LAYERS = 100_000

_LAYER_START = re.compile(r"""[^#"']*\blayers?\s*(?:[:{<#]|$)""")
_UNKNOWN_FIELD = re.compile(r'Message type "([\w.]+)" has no field named "(\w+)"')
_UNKNOWN_VALUE = re.compile(r'Enum type "([\w.]+)" has no value named (\w+)')
_CURLY_QUOTE = re.compile("[\u2018-\u201f]|:\\s*\ufffd")  # the second is how Windows-1252's are decoded
_PATH_FIELDS = "source|mean_file|file_name|root_folder|net|train_net|test_net|snapshot_prefix|weights"
# A backslash that is no escape which protobuf itself writes: it would read `data\train` with a tab in it.
_WINDOWS_PATH = re.compile(rf"""[^#]*?\b({_PATH_FIELDS})\s*:\s*["'](?:[^"'\\]|\\[\\']|\\[23][0-7][0-7])*+\\""")
_PLACEHOLDER = re.compile(r"\$\{?\w+\}?|\{\{.*?\}\}|%\(?\w*\)?[sdf]|\{\w*\}(?=\s*$)|:\s*<\w+>|@\w+@")
_LONGEST_QUOTE = 200


@dataclass(frozen=True)
class Prototxt:
    net: Any  # a NetParameter
    source: str
    layer_lines: list[int]  # 0 where unknown

    @classmethod
    def of(cls, net: Any, source: str) -> "Prototxt":
        """For a copy of a net that has no text of its own."""
        return cls(blocks.converted(net, caffe_pb2.NetParameter), source, [0] * (len(net.layer) + len(net.layers)))

    def at(self, index: int) -> str:
        return f"{self.source}:{self.layer_lines[index]}" if self.layer_lines[index] else self.source

    def place(self, index: int) -> str:
        """How messages name the layer at `index`."""
        layer = self.net.layer[index]
        return f"{self.at(index)}: layer {layer.name!r} ({layer.type})"


def read_text(path: FilePath) -> str:
    content = read_file(path, LARGEST_PROTOTXT, "is it a weight file, and are the arguments swapped?")
    if verdict := impostor(content):
        raise ModelError(f"{path}: {verdict}")
    if b"\0" in content:
        raise ModelError(
            f"{path}: is not a UTF-8 prototxt; is it a weight file (are the arguments swapped?), or saved as UTF-16?"
        )
    # Comments come in every encoding, and only they may hold bytes that are not UTF-8.
    return content.decode(errors="replace")


def read_prototxt(path: FilePath, allow_python: bool = True) -> Prototxt:
    return parse_prototxt(read_text(path), str(path), allow_python)


def parse_prototxt(text: str, source: str, allow_python: bool = True) -> Prototxt:
    net = caffe_pb2.NetParameter()
    return Prototxt(net, source, parse_message(text, source, net, allow_python))


def parse_message(text: str, source: str, message: Any, allow_python: bool = True) -> list[int]:
    """Fill `message`. If it is a net, return the line of each layer. An unknown field may be an installed plugin's."""
    if len(text) > LARGEST_PROTOTXT:
        raise ModelError(f"{source}: has {len(text)} characters, and the limit is {LARGEST_PROTOTXT}")
    text = io.StringIO(text.removeprefix("\ufeff"), newline=None).read()
    if isinstance(message, caffe_pb2.SolverParameter):
        text = quote_bare_strings(text)
    elif excess := line_past_limit(text, MOST_LAYERS):
        raise _too_many_layers(source, excess)
    while True:
        target = blocks.wide_class(message)() if any(name in text for name in blocks.names()) else type(message)()
        try:
            layer_lines = _parse(text.split("\n"), source, target)
            break
        except _UnknownFieldError as error:
            if not (allow_python and load_plugins()):
                raise ModelError(*error.args) from None
    message.MergeFromString(target.SerializePartialToString())
    return layer_lines


def as_text(message: Any) -> str:
    return text_format.MessageToString(blocks.widened(message), as_utf8=True)


class _UnknownFieldError(ModelError):
    pass


def _parse(text_lines: list[str], source: str, message: Any) -> list[int]:
    net = message if message.DESCRIPTOR.name == "NetParameter" else caffe_pb2.NetParameter()
    layers, old_layers = net.layer, net.layers
    layer_lines: list[int] = []

    def lines() -> Iterator[str]:
        """The parser reports no positions, but it pulls lines one at a time: watch the layers appear."""
        start = 0
        for number, line in enumerate(text_lines, 1):
            start = number if _LAYER_START.match(line) else start
            if "\\" in line and (found := _WINDOWS_PATH.match(line)):
                raise ModelError(
                    f"{source}:{number}: {found[1]} is a Windows path, and in a prototxt a backslash starts an escape; "
                    "write / or \\\\ instead"
                )
            yield line
            layer_lines.extend([start or number] * (len(layers) + len(old_layers) - len(layer_lines)))
            if len(layer_lines) > MOST_LAYERS:
                raise _too_many_layers(source, number)

    try:
        text_format.ParseLines(lines(), message)  # type: ignore[attr-defined]  # public, but missing from the stubs
    except (text_format.ParseError, ValueError, OverflowError) as error:
        number = min(getattr(error, "GetLine", lambda: None)() or len(text_lines), len(text_lines))
        last = layers[-1] if layers else None
        owner = f"in or after layer {last.name!r} ({last.type}): " if last is not None and last.name else ""
        cause = _cause(str(error), text_lines[number - 1], last.type if last is not None else "")
        kind = _UnknownFieldError if _UNKNOWN_FIELD.search(str(error)) else ModelError
        raise kind(f"{source}:{number}: {owner}{cause}") from None
    return layer_lines


def _too_many_layers(source: str, line: int) -> ModelError:
    return ModelError(f"{source}:{line}: has more layers than the limit of {MOST_LAYERS}")


def _other_kind_of_file(message: str, field: str) -> str:
    if message == "caffe.NetParameter" and field in caffe_pb2.SolverParameter.DESCRIPTOR.fields_by_name:
        return "That is a solver's setting: is this a solver file, where a net is needed?"
    if message == "caffe.SolverParameter" and field in caffe_pb2.NetParameter.DESCRIPTOR.fields_by_name:
        return "That belongs in a net: is this a net's prototxt, where a solver file is needed?"
    return ""


def _about_field(message: str, field: str, layer_type: str) -> str:
    """That we lack a layer is never said of one that the user has registered."""
    if not blocks.is_registered(layer_type):
        return explain_field(field) or explain_type(layer_type) or _other_kind_of_file(message, field)
    if blocks.block_of(layer_type):
        return ""
    if message == "caffe.LayerParameter" and field.endswith("_param") and explain_type(layer_type):
        return f'To give your layer that block, write register_layer("{layer_type}", {field}=SomeDataclass)'
    return explain_field(field) or _other_kind_of_file(message, field)


def _cause(complaint: str, line: str, layer_type: str) -> str:
    cause = re.sub(r"^\d+:\d+ : ", "", complaint).removesuffix(".").replace(f"'{line}': ", "")
    if len(cause) > 2 * _LONGEST_QUOTE:
        cause = f"{cause[:_LONGEST_QUOTE]} ... {cause[-_LONGEST_QUOTE:]}"
    code = line[:_LONGEST_QUOTE].partition("#")[0]
    if found := _UNKNOWN_FIELD.search(complaint):
        known = _about_field(found[1], found[2], layer_type)
        fields = blocks.pool().FindMessageTypeByName(found[1]).fields_by_name
        return f"{found[1].removeprefix('caffe.')} has no field {found[2]!r}" + (
            f". {known}" if known else did_you_mean(found[2], fields)
        )
    if _CURLY_QUOTE.search(code):
        return f"{code.strip()!r} has curly quotes; retype them as straight ones"
    if found := _PLACEHOLDER.search(code):
        return f"{found[0].lstrip(': ')!r} is a placeholder: this is a template that was never filled in"
    if found := _UNKNOWN_VALUE.search(complaint):
        known = explain_type(found[2])
        return cause + (
            f". {known}" if known else did_you_mean(found[2], blocks.pool().FindEnumTypeByName(found[1]).values_by_name)
        )
    if re.search(r"Couldn't parse \w+: [A-Za-z_]\w*$", cause):
        return f"{cause}; is this a template that was never filled in?"
    if re.search(r'Expected "[}>]"', cause):
        return f"the file ends inside a block: a closing brace is missing, or it is truncated ({cause})"
    return cause
