"""Checking the names and arrays that a call gives a net, and putting the arrays in its blobs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ..blob import Blob, value_of
from ..devices import cuda, staging
from ..devices.convert import fill_on_host
from ..devices.formats import Shape
from ..devices.mode import gpu_mode
from ..devices.tensor import Tensor
from ..errors import ModelError, did_you_mean
from .recipe import names


def listed(given: Iterable[str] | None, inputs: Sequence[str]) -> list[str]:
    found = [] if given is None or (isinstance(given, str) and not given) else names(given)
    if not all(isinstance(name, str) for name in found):
        example = f"forward({[*inputs, 'data'][0]}=array)"
        raise ModelError(f"the first argument lists blobs to return by name; arrays go by keyword, as in {example}")
    return found


def known(blobs: Mapping[str, Blob], wanted: list[str]) -> list[str]:
    for name in wanted:
        if name not in blobs:
            raise ModelError(f"the net has no blob {name!r}{did_you_mean(name, blobs)}")
    return wanted


def assign(
    blobs: Mapping[str, Blob], field: str, arrays: Mapping[str, Any], expected: Sequence[str], kind: str
) -> None:
    if arrays and set(arrays) != set(expected):
        raise ModelError(f"the keywords {sorted(arrays)} must be the net's {kind}, {sorted(expected)}")
    for name, array in arrays.items():
        on_gpu = cuda.on_gpu(array) if gpu_mode() and not isinstance(array, np.ndarray) else None
        blob, shape = blobs[name], np.shape(array) if on_gpu is None else on_gpu.shape
        # As in pycaffe, the batch size must match and the other axes may broadcast.
        fits = len(shape) <= len(blob.shape) and all(a in (1, b) for a, b in zip(shape[::-1], blob.shape[::-1]))
        if not fits or shape[:1] != blob.shape[:1]:
            raise ModelError(
                f"an array of shape {shape} does not fit blob {name!r} of shape {blob.shape}; "
                f"to change the size, call net.blobs[{name!r}].reshape first"
            )
        tensor = getattr(value_of(blob), field)
        if on_gpu is not None:
            tensor.overwrite(gpu=True).reshape(blob.shape)[...] = on_gpu
        elif not gpu_mode() and type(array) is np.ndarray and array.dtype.kind == "f":  # a view would take longer
            fill_on_host(tensor.overwrite(gpu=False).reshape(blob.shape), array)
        elif not (gpu_mode() and _sent(tensor, array, blob.shape)):
            fill_on_host(getattr(blob, field), array)


def _sent(tensor: Tensor, array: Any, shape: Shape) -> bool:
    """Give a tensor a large array by the shortest way to the GPU. False if a plain assignment must do it."""
    if tensor.count * tensor.element.size < staging.SMALLEST or (values := np.asarray(array)).dtype.kind not in "biuf":
        return False
    values = values if values.shape == shape else np.broadcast_to(values, shape)
    if tensor.is_viewed(gpu=False):  # that view must show the values
        if np.may_share_memory(values, tensor.buffer(tensor.plain(gpu=False))):
            return False
        staging.copy(tensor.overwrite(gpu=False), values)
        return True
    try:
        narrow = cuda.zeros(values.size, values.dtype.name) if values.itemsize < tensor.element.size else None
        target = tensor.overwrite(gpu=True)
    except MemoryError:  # the pass will meet it too, and name the layer
        return False
    staging.upload(target if narrow is None else narrow, values)
    if narrow is not None:
        target[...] = narrow
    return True
