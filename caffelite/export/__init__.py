"""Writing a net as an ONNX model. Only `export_onnx` is public, as `caffelite.export_onnx`."""

import importlib.util
from collections.abc import Sequence

from ..errors import EngineError
from ..net import Net
from ..process.files import FilePath, write_file


def export_onnx(
    net: Net, path: FilePath, *, outputs: Sequence[str] | None = None, check: bool = True, dynamic_size: bool = False
) -> float | None:
    """Write the net, with its current weights and shapes, in float32 and with a dynamic batch size.

    `outputs` names the blobs to compute; by default the net's own. With `check`, ONNX Runtime runs the model before it
    is written, and the result is the largest error against this net, relative to each output's largest value.
    With `dynamic_size` the images' height and width are dynamic too, and the check includes a second size.
    The net is left as it was, and so is an existing file if anything fails.
    """
    for module in ("onnx", "onnxruntime")[: 1 + check]:
        if not importlib.util.find_spec(module):
            raise EngineError(f'exporting needs {module}: install the onnx extra (in a clone: pip install ".[onnx]")')
    from .checking import largest_error
    from .model import Export

    export = Export(net, outputs, dynamic_size)
    content = export.serialise()
    error = largest_error(export, content) if check else None
    write_file(path, content)
    return error
