"""Running an exported model in ONNX Runtime against the net that it came from."""

import math
from collections.abc import Iterator

import numpy as np
import onnxruntime

from ..blob import Value
from ..checks.samples import relative_error, sample
from ..devices.formats import Array
from ..errors import ModelError, logger
from ..layers.base import peek
from ..net.subnet import needed_nodes
from .model import Export

_NOTABLE, _WRONG = 1e-4, 1e-2
_ERRORS_ONLY = 3  # ONNX Runtime's log level


def largest_error(export: Export, content: bytes) -> float:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ERRORS_ONLY
    errors = dict.fromkeys(export.outputs, 0.0)
    session = None
    for inputs in _batches(export):
        copy = export.copy()  # a new one, whose recurrent layers start from zeros
        for value, array in inputs.items():
            copy.set_input(value, array)
        copy.net.forward_pass()
        try:
            session = session or onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
            results = session.run(None, {export.names[value]: array for value, array in inputs.items()})
        except Exception as error:  # its errors have no common base
            raise ModelError(f"ONNX Runtime cannot run the exported model: {error}") from None
        for value, got in zip(export.outputs, results):
            is_table = export.graph.producer[value].traits.row_axis > 0
            error_of = _error_of_rows if is_table else relative_error
            errors[value] = max(errors[value], error_of(got, peek(copy.blob(value))))
    for value, size in errors.items():
        _judge(export, value, size)
    return max(errors.values())


def _batches(export: Export) -> Iterator[dict[Value, Array]]:
    """What the net's inputs hold, unless that is all zeros; then made-up values at another batch size and size."""
    graph = export.graph
    held = {value: peek(export.net.blobs[graph.name_of[value]]).astype(np.float32) for value in export.inputs}
    first = {value: array if array.any() else sample(graph, value, value.shape) for value, array in held.items()}
    yield first
    for other in filter(None, (export.batching.other, export.batching.resized)):
        yield first | {value: sample(graph, value, shape) for value, shape in other.items()}


def _error_of_rows(got: Array, want: Array) -> float:
    """Detections whose scores differ only by rounding may come in either order."""
    from scipy.spatial import KDTree

    got, want = got[0, 0], want[0, 0]
    if not (np.isfinite(got).all() and np.isfinite(want).all()):
        return relative_error(got, want)
    return max(float(KDTree(a).query(b, p=math.inf)[0].max()) for a, b in ((got, want), (want, got)))


def _judge(export: Export, value: Value, error: float) -> None:
    if error <= _NOTABLE:
        return
    message = f"in ONNX Runtime, output {export.names[value]!r} differs from the net's by {error:.1e}"
    # Layers without a gradient pick among the values that they read, so rounding can change anything.
    pickers = [
        node.name
        for node in needed_nodes(export.graph, [value])
        if node.traits.tops_with_gradient < len(node.top) and len(node.traits.shape_only) < len(node.bottom)
    ]
    if error > _WRONG and not pickers:
        raise ModelError(f"{message}, so nothing was written; switch the check off to write it anyway")
    cause = f"; a near tie in layer {pickers[-1]!r} can cause that, so check it on a real input" if pickers else ""
    logger.warning("%s%s", message[0].upper() + message[1:], cause)
