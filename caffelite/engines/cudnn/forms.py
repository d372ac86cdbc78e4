"""The forms in which one convolution may be put to cuDNN. Timing decides among them."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ... import ops
from ...devices.formats import Element
from ..kernel import Setting
from .packing import Packing

_MOST_SEPARATE_GROUPS = 8
_PIECE_BYTES = 128 << 20  # of input and output: without tensor cores, workspaces are several times that


class Form(NamedTuple):
    suffix: str
    op: ops.Conv
    packing: Packing | None = None
    groups: int = 1  # how many launches, each on its own channels
    pieces: int = 1  # and each on its own images
    roomy: bool = False  # with a workspace of gigabytes, as FFTs want
    planar: bool = False  # on copies in Caffe's layout, for which cuDNN has more float32 engines


def _images_in_a_piece(op: ops.Conv, element: Element) -> int:
    """For a larger batch, the engines with a modest workspace can take minutes. Each piece must start aligned."""
    per_image = op.channels * math.prod(op.window.input), op.filters * math.prod(op.window.output)
    most = max(_PIECE_BYTES // (sum(per_image) * element.size), 1)
    sizes = (size for size in range(most, 0, -1) if size * math.gcd(*per_image) % element.per_pack == 0)
    return op.batch if most >= op.batch else next((size for size in sizes if op.batch % size == 0), op.batch)


def unpacked_forms(op: ops.Conv, setting: Setting, channels_last: bool, has_gap: bool) -> Iterator[Form]:
    """The best guess first. With `has_gap`, the bottom is a part of a Slice."""
    batch = op.batch if setting.tensor_cores else _images_in_a_piece(op, setting.element)
    form = Form(f", {batch} images at a time" * (batch < op.batch), replace(op, batch=batch), pieces=op.batch // batch)
    # cuDNN's fastest engines take no groups, or only very thin ones.
    one = replace(form.op, channels=op.channels // op.groups, filters=op.filters // op.groups, groups=1)
    aligned = math.gcd(one.channels, one.filters) % setting.element.per_pack == 0
    if channels_last and 1 < op.groups <= _MOST_SEPARATE_GROUPS and aligned and not op.epilogue.add:
        yield form._replace(suffix=f"{form.suffix}, group by group", op=one, groups=op.groups)
    yield form
    if setting.tensor_cores:
        return
    large_kernel = max(op.window.kernel, default=0) > 3
    if large_kernel and set(op.window.stride) == {1}:
        yield form._replace(suffix=f"{form.suffix}, with a large workspace", roomy=True)
    if channels_last and (large_kernel or op.groups > 1) and form.pieces == 1 and not has_gap:
        yield form._replace(suffix=", in Caffe's layout", planar=True)
