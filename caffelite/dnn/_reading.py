"""Reading a net from files or from buffers."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import ModelError
from ..process.files import write_file
from ..proto.text import Prototxt, parse_prototxt, read_prototxt
from ..proto.weights import StoredLayer, read_weights
from ._layers import Model
from ._net import Net, net_of

_WEIGHTS_BUFFER = "<weights buffer>"


def readNetFromCaffe(
    prototxt: Any = None, caffeModel: Any = None, *, bufferProto: Any = None, bufferModel: Any = None
) -> Net:
    """Each argument is a path, or a file's content as bytes or a uint8 array."""
    text, weights = (
        (prototxt if bufferProto is None else bufferProto),
        (caffeModel if bufferModel is None else bufferModel),
    )
    parsed = _prototxt(text)
    if _is_missing(weights):
        return net_of(Model(parsed, None, ""))
    if _is_path(weights):
        return net_of(Model(parsed, read_weights(weights), str(weights)))
    # Weights are told apart by their content and may be read late, both of which need a file.
    with tempfile.TemporaryDirectory() as folder:
        return net_of(Model(parsed, _buffered_weights(weights, Path(folder, "weights")), _WEIGHTS_BUFFER))


def readNet(
    model: Any = None, config: Any = None, framework: Any = "", *, bufferModel: Any = None, bufferConfig: Any = None
) -> Net:
    """`readNet(weights, prototxt)` in either order, or with buffers `readNet("caffe", weights, prototxt)`."""
    if bufferModel is None and not (config is None or _is_path(config)):
        framework, bufferModel, bufferConfig = model, config, framework if bufferConfig is None else bufferConfig
    elif bufferModel is not None and model is not None:
        framework = model
    if not isinstance(framework, str) or framework.lower() not in ("", "caffe"):
        raise ModelError(f"the framework is {repr(framework)[:40]}; caffelite.dnn reads only 'caffe'")
    if bufferModel is not None:
        return readNetFromCaffe(bufferConfig, bufferModel)
    first, second = (Path(path).suffix.lower() if _is_path(path) else "" for path in (model, config))
    if not framework and not {first, second} & {".prototxt", ".caffemodel"}:
        raise ModelError(
            f"{model}: caffelite.dnn reads only Caffe's .prototxt and .caffemodel; for other names use readNetFromCaffe"
        )
    swapped = first == ".prototxt" or second == ".caffemodel"
    return readNetFromCaffe(model, config) if swapped else readNetFromCaffe(config, model)


def _is_path(given: Any) -> bool:
    return isinstance(given, str | os.PathLike)


def _is_missing(given: Any) -> bool:
    return given is None or (isinstance(given, str) and not given)


def _content(given: Any) -> bytes:
    try:
        return memoryview(given).tobytes()
    except TypeError:
        raise ModelError(f"needs a path, bytes or a uint8 array, not a {type(given).__name__}") from None


def _prototxt(given: Any) -> Prototxt:
    if _is_missing(given):
        raise ModelError("a Caffe model needs its prototxt as well as its weights")
    if _is_path(given):
        return read_prototxt(given, allow_python=False)
    content = _content(given).rstrip(b"\0")
    if b"\0" in content:
        raise ModelError("<prototxt buffer>: is not UTF-8 text; is it a weight file, and are the arguments swapped?")
    return parse_prototxt(content.decode(errors="replace"), "<prototxt buffer>", allow_python=False)


def _buffered_weights(given: Any, path: Path) -> Sequence[StoredLayer]:
    write_file(path, _content(given))
    try:
        return read_weights(path)
    except ModelError as error:
        raise ModelError(str(error).replace(str(path), _WEIGHTS_BUFFER)) from None
