"""A warning for nets written for the Crop of HED's and FCN's early forks, which worked out its own offsets."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .. import ops
from ..blob import Value
from ..devices.formats import Array
from ..errors import logger
from .node import Node


class _Grid(NamedTuple):
    """On each spatial axis, pixel x of a value is centred on `scale * x + shift` of `source`."""

    source: Value
    scale: Array = 1.0
    shift: Array = 0.0


def warn_of_shifted_crops(nodes: Sequence[Node]) -> None:
    if not any(map(_is_bare_crop, nodes)):
        return
    grids: dict[Value, _Grid] = {}
    for node in nodes:
        given = [grids[value] for value in node.bottom]
        if _is_bare_crop(node) and (offsets := _aligning_offsets(*given)):
            logger.warning(
                "%s: has no crop_param, so it crops at 0, as in Caffe, which shifts the picture against its second "
                "bottom. To align them, as HED's and early FCN's forks do, add crop_param { offset: %s }; "
                "to keep the shift, add crop_param { offset: 0 }",
                node.place,
                offsets[0] if len(set(offsets)) == 1 else offsets,
            )
            grids[node.top[0]] = given[1]  # so that later offsets are right once this one is set
            continue
        for value in node.top:
            grids[value] = (given and node.array_layer and _through(node, given[0], value)) or _Grid(value)


def _is_bare_crop(node: Node) -> bool:
    return bool(node.array_layer) and node.layer.type == "Crop" and not node.param.HasField("crop_param")


def _aligning_offsets(cut: _Grid, like: _Grid) -> list[int]:
    """Empty if the two are aligned, or if no offsets could align them."""
    if cut.source is not like.source or not np.allclose(cut.scale, like.scale):
        return []
    offsets = np.atleast_1d(np.floor((like.shift - cut.shift) / cut.scale + 0.5))
    return [int(offset) for offset in offsets] if offsets.any() and (offsets >= 0).all() else []


def _through(node: Node, grid: _Grid, top: Value) -> _Grid | None:
    """A top's grid from that of the first bottom, if the layer keeps pixels in their places."""
    op, shape = node.op(), node.bottom[0].shape
    if isinstance(op, ops.Conv | ops.Pool) and len(op.window.kernel) == len(shape) - 2:
        window = op.window
        stride, centre = np.array(window.stride), np.subtract(window.kernel, 1) * window.dilation / 2 - window.pad
        if isinstance(op, ops.Conv) and op.transposed:
            stride, centre = 1 / stride, -centre / stride
        return _Grid(grid.source, grid.scale * stride, grid.shift + grid.scale * centre)
    if node.layer.type == "Crop":
        settings, offsets = node.param.crop_param, np.zeros(len(shape))
        offsets[settings.axis :] = list(settings.offset) or 0
        return grid._replace(shift=grid.shift + grid.scale * offsets[2:])
    return grid if top.shape[2:] == shape[2:] else None
