"""What a net and its weights may be given as: a path, or something that a program already holds."""

import os
import re
from typing import Any, Protocol

from google.protobuf.message import Message

from ..errors import ModelError
from ..process.files import FilePath, path_text
from ..proto import caffe_pb2
from ..proto.text import MOST_LAYERS, Prototxt, as_text, parse_prototxt
from ..proto.weights import StoredLayer, parse_weights, read_weights


class _Readable(Protocol):
    def read(self) -> bytes: ...


class _Spec(Protocol):
    def to_proto(self) -> Any: ...


Description = Message | _Spec
Weights = FilePath | bytes | bytearray | memoryview | _Readable

# Every weight file has one: the tags of its layers do, and so does HDF5's signature.
_CONTROL_BYTE = re.compile(rb"[\x00-\x1f]")


def is_path(given: object) -> bool:
    return isinstance(given, str | bytes | os.PathLike)


def is_weights(given: object) -> bool:
    return is_path(given) or isinstance(given, bytearray | memoryview) or hasattr(given, "read")


def described(given: Any, allow_python: bool, otherwise: str) -> Prototxt:
    """A copy of a NetParameter, or of what a NetSpec describes."""
    message = given.to_proto() if hasattr(type(given), "to_proto") else given
    if not (isinstance(message, Message) and message.DESCRIPTOR.name == "NetParameter"):
        raise ModelError(f"a net is given as {otherwise}, a NetParameter or a NetSpec, not as a {type(given).__name__}")
    source = f"<{type(given).__name__}>"
    if not isinstance(message, caffe_pb2.NetParameter):  # a fork's schema may give our numbers to other fields
        return parse_prototxt(as_text(message), source, allow_python)
    prototxt = Prototxt.of(message, source)
    if len(prototxt.layer_lines) > MOST_LAYERS:
        raise ModelError(f"{source}: has more layers than the limit of {MOST_LAYERS}")
    return prototxt


def stored_weights(given: Any) -> tuple[list[StoredLayer], str]:
    """The layers, and what messages call their source. Bytes are a path unless only content can be meant."""
    if not is_weights(given):
        raise ModelError(f"weights are given as a path, bytes or an open file, not as a {type(given).__name__}")
    source = "<bytes>"
    if is_path(given):
        if not (isinstance(given, bytes) and _CONTROL_BYTE.search(given)) or os.path.lexists(given):
            return read_weights(path := path_text(given)), path
    elif hasattr(given, "read"):
        source = name if isinstance(name := getattr(given, "name", None), str) and name else "<file>"
        given = _content(given, source)
    return parse_weights(bytes(given), source), source


def _content(file: Any, source: str) -> bytes:
    try:
        content = "" if isinstance(file.read(0), str) else file.read()
    except (OSError, ValueError, EOFError) as error:
        raise ModelError(f"{source}: cannot be read: {error}") from None
    if isinstance(content, str):
        raise ModelError(f'{source}: is open as text; open it with "rb"')
    if not content:
        raise ModelError(f"{source}: is empty, or has already been read to its end")
    return content
