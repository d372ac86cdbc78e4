"""Where a pixel of one NetSpec top lies in another, and the Crop layer that lines the two up.

A map is (axis, scale, shift): the coordinate x becomes scale * x + shift on the axes after `axis`, which is None if the
map holds for any.
"""

from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from .errors import ModelError
from .net_spec import Function, Top, layers

__all__ = [
    "PASS_THROUGH_LAYERS",
    "AxisMismatchException",
    "UndefinedMapException",
    "compose",
    "conv_params",
    "coord_map",
    "coord_map_from_to",
    "crop",
    "crop_params",
    "inverse",
]

_Map = tuple[int | None, Any, Any]
_IDENTITY: _Map = (None, 1, 0)

# The types that move no pixel. Scripts append their own.
PASS_THROUGH_LAYERS = [
    *("AbsVal", "BNLL", "Clip", "ELU", "Exp", "Log", "Mish", "PReLU", "Power", "ReLU", "ReLU6", "Sigmoid", "Swish"),
    *("TanH", "Threshold", "BatchNorm", "Bias", "LRN", "MVN", "Scale", "Dropout", "Eltwise", "Split"),
]


class UndefinedMapException(ModelError):
    """A layer's tops have no spatial relation to its bottoms."""


class AxisMismatchException(ModelError):
    """Two maps disagree on which axes are spatial."""


class _MisalignedError(ModelError, AssertionError):
    """pycaffe asserts that a crop is possible."""


def _settings(fn: Function, field: str) -> dict[str, Any]:
    return {**fn.params, **fn.params.get(field, {})}


def conv_params(fn: Function) -> tuple[int, Any, Any, Any]:
    """A windowed layer's channel axis, stride, kernel size with its dilation, and padding."""
    settings = _settings(fn, "pooling_param" if fn.type_name == "Pooling" else "convolution_param")

    def sizes(key: str, default: int) -> Any:
        stem = key.removesuffix("_size")
        if f"{stem}_h" in settings or f"{stem}_w" in settings:
            return np.array([settings.get(f"{stem}_{side}", default) for side in "hw"])
        return np.array(settings.get(key, default), ndmin=1)

    kernel = sizes("kernel_size", 0)
    if not kernel.all():
        raise UndefinedMapException(f"a {fn.type_name} layer with no kernel size has no coordinate map")
    return settings.get("axis", 1), sizes("stride", 1), (kernel - 1) * sizes("dilation", 1) + 1, sizes("pad", 0)


def crop_params(fn: Function) -> tuple[int, Any]:
    """A Crop layer's first cropped axis, and its offsets."""
    settings = _settings(fn, "crop_param")
    return settings.get("axis", 2), np.array(settings.get("offset", 0), ndmin=1)


def coord_map(fn: Function) -> _Map:
    """The map from a layer's bottom to its top."""
    if fn.type_name in PASS_THROUGH_LAYERS:
        return _IDENTITY
    if fn.type_name == "Crop":
        first_axis, offset = crop_params(fn)
        return first_axis - 1, 1, -offset
    if fn.type_name not in ("Convolution", "Deconvolution", "Im2col", "Pooling"):
        raise UndefinedMapException(f"a {fn.type_name} layer has no coordinate map")
    axis, stride, kernel, pad = conv_params(fn)
    to_window_centre = axis, stride, (kernel - 1) / 2 - pad
    return to_window_centre if fn.type_name == "Deconvolution" else inverse(to_window_centre)


def compose(base_map: _Map, next_map: _Map) -> _Map:
    """The map that applies `next_map` and then `base_map`."""
    axes = {base_map[0], next_map[0]} - {None}
    if len(axes) > 1:
        raise AxisMismatchException(f"one map has its channels on axis {base_map[0]}, and one on axis {next_map[0]}")
    return next(iter(axes), None), base_map[1] * next_map[1], base_map[1] * next_map[2] + base_map[2]


def inverse(coord_map: _Map) -> _Map:
    axis, scale, shift = coord_map
    return axis, 1 / scale, -shift / scale


def _ancestors(top: Top) -> Iterator[tuple[Top, _Map]]:
    """`top` and each top that reaches it through spatial layers, nearest first, with the map from there to `top`."""
    queue, seen = deque([(top, _IDENTITY)]), {top}
    while queue:
        ancestor, onward = queue.popleft()
        yield ancestor, onward
        try:
            through = compose(onward, coord_map(ancestor.fn))
        except UndefinedMapException:
            continue
        # A Crop's second bottom gives only a size.
        for bottom in ancestor.fn.inputs[: 1 if ancestor.fn.type_name == "Crop" else None]:
            if bottom not in seen:
                seen.add(bottom)
                queue.append((bottom, through))


def coord_map_from_to(top_from: Top, top_to: Top) -> _Map:
    """The map from one top to another, by way of a top that both come from."""
    sources = dict(_ancestors(top_from))
    for ancestor, to_target in _ancestors(top_to):
        if ancestor in sources:
            return compose(to_target, inverse(sources[ancestor]))
    raise ModelError(
        f"no chain of spatial layers connects the {top_from.fn.type_name} layer's top "
        f"with the {top_to.fn.type_name} layer's"
    )


def crop(top_from: Top, top_to: Top) -> Top:
    """A Crop layer that cuts `top_from` down to the pixels of `top_to`."""
    axis, scale, shift = coord_map_from_to(top_from, top_to)
    offset = np.round(-np.atleast_1d(shift))
    if not np.allclose(scale, 1, rtol=0):
        raise _MisalignedError(f"cannot crop tops of different scales: the ratio is {scale}")
    if not np.allclose(offset, -shift, rtol=0) or offset.min() < 0:
        raise _MisalignedError(f"cannot crop at {-shift}: an offset must be a whole number, and not negative")
    first_axis = 2 if axis is None else axis + 1
    return layers.Crop(top_from, top_to, crop_param={"axis": first_axis, "offset": offset.astype(int).tolist()})
