"""Bringing old spellings of a net up to date."""

from ..errors import ModelError
from . import caffe_pb2
from .text import Prototxt

_LEGACY_AXES = 4


def upgrade(prototxt: Prototxt) -> None:
    if prototxt.net.layers:
        raise ModelError(
            f"{prototxt.source}: uses the V1 `layers {{ }}` form, which is not supported yet; "
            "Caffe's upgrade_net_proto_text rewrites it as `layer { }`"
        )
    _upgrade_inputs(prototxt)


def _upgrade_inputs(prototxt: Prototxt) -> None:
    """Turn `input` with `input_dim` or `input_shape` into a first layer named "input"."""
    net = prototxt.net
    if not net.input:
        return
    dims = list(net.input_dim)
    shapes = [list(shape.dim) for shape in net.input_shape]
    if dims and shapes:
        raise ModelError(f"{prototxt.source}: give `input_dim` or `input_shape`, not both")
    shapes = shapes or [dims[at : at + _LEGACY_AXES] for at in range(0, len(dims), _LEGACY_AXES)]
    if len(shapes) != len(net.input) or len(dims) % _LEGACY_AXES:
        raise ModelError(
            f"{prototxt.source}: each of the inputs {list(net.input)} needs one `input_shape` or four `input_dim`; "
            f"found {len(net.input_shape)} and {len(dims)}"
        )
    layer = caffe_pb2.LayerParameter(name="input", type="Input", top=net.input)
    for shape in shapes:
        layer.input_param.shape.add(dim=shape)
    net.layer.insert(0, layer)
    prototxt.layer_lines.insert(0, 0)
    for field in ("input", "input_dim", "input_shape"):
        net.ClearField(field)
