"""What OpenCV takes in a prototxt and Caffe does not, rewritten so that a caffelite.Net can run it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from .. import ops
from ..devices.formats import Shape
from ..errors import ModelError
from ..layer import Blobs
from ..layers.base import canonical_axis
from ..layers.eltwise import EltwiseLayer
from ..layers.scale import ScaleLayer
from ..net import TEST
from ..net.subnet import Names, Rewritten, drop_weight_fillers
from ..plan.node import Node, blame
from ..plan.rewrite import LayerSpec
from ..proto import caffe_pb2
from ..proto.text import Prototxt
from ..proto.upgrade import upgrade
from . import _custom


class ChannelEltwise(EltwiseLayer):
    """A bottom may have one value for each channel of each image, which then stands for all of its positions."""

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        shapes = [blob.shape for blob in bottom]
        whole = next((shape for shape in shapes if shape != _per_channel(shape)), shapes[0])
        if not set(shapes) <= {whole, _per_channel(whole)}:
            raise ModelError(
                f"all bottoms must have one shape, or one value for each image and channel as in "
                f"{_per_channel(whole)}, not {', '.join(map(str, shapes))}"
            )
        self._spreads = len(set(shapes)) > 1
        top[0].reshape(whole)

    def op(self) -> ops.Op | None:
        return None if self._spreads else super().op()


def _per_channel(shape: Shape) -> Shape:
    return shape[:2] + (1,) * len(shape[2:])


class CountedScale(ScaleLayer):
    """The second bottom may have any shape, if it has one factor for each position along some axes from `axis` on."""

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        shape, count = bottom[0].shape, bottom[1].count
        axis = canonical_axis(self.settings.axis, shape) if bottom[1].shape else 0
        spans = [axes for axes in range(len(shape) - axis + 1) if math.prod(shape[axis : axis + axes]) == count]
        if not spans:
            raise ModelError(
                f"values of shape {bottom[1].shape} do not match a bottom of shape {shape} from axis {axis}"
            )
        self._spread(shape, axis, spans[0], top)


def _looser_class(layer: Any) -> type | None:
    if layer.type in _custom.registered():
        return None
    if layer.type == "Scale" and len(layer.bottom) == 2 and not layer.scale_param.bias_term:
        return CountedScale
    return ChannelEltwise if layer.type == "Eltwise" else None


def upgrade_loosely(prototxt: Prototxt) -> None:
    """OpenCV also takes `input` with no shape."""
    net = prototxt.net
    names = [] if net.input_dim or net.input_shape else list(net.input)
    del net.input[: len(names)]
    upgrade(prototxt)
    if names:
        net.layer.insert(0, caffe_pb2.LayerParameter(name="input", type="Input", top=names))
        prototxt.layer_lines.insert(0, 0)


def declared_shapes(specs: Sequence[LayerSpec]) -> dict[str, Shape]:
    declared: dict[str, Shape] = {}
    for param, place, *_ in (spec for spec in specs if spec.param.type == "Input"):
        shapes = [tuple(shape.dim) for shape in param.input_param.shape]
        if len(shapes) not in (0, 1, len(param.top)):
            raise ModelError(
                f"{place}: give one shape, or one for each of the {len(param.top)} tops, not {len(shapes)}"
            )
        declared |= dict(zip(param.top, shapes * len(param.top)))
    return declared


def rewritten(original: Prototxt, specs: Sequence[LayerSpec], shapes: Mapping[str, Shape]) -> Rewritten:
    """A copy of each of these layers, with the inputs at `shapes`. Those of users' classes are left to the caller."""
    net = caffe_pb2.NetParameter(name=original.net.name, layer=[spec.param for spec in specs])
    names, current = Names(name for layer in net.layer for name in layer.top), dict[str, str]()
    for layer, spec in zip(net.layer, specs):
        for field in ("include", "exclude"):
            layer.ClearField(field)
        while layer.param and not layer.param[-1].name:  # only sharing matters here, and OpenCV takes spare blocks
            del layer.param[-1]
        drop_weight_fillers(layer)
        if layer.HasField("detection_output_param"):  # OpenCV writes no files
            layer.detection_output_param.ClearField("save_output_param")
        with blame(spec.place):
            keeps_shape = layer.type not in _custom.registered() and _overwrites(spec._replace(param=layer))
        # To OpenCV a top with a bottom's name is a new blob, which may have another shape.
        renamed = [name for name in layer.top if name in spec.in_place and not keeps_shape]
        layer.bottom[:] = [current.get(name, name) for name in layer.bottom]
        current |= {name: names.fresh(name) for name in renamed}
        layer.top[:] = [current.get(name, name) for name in layer.top]
        if layer.type == "Input":
            layer.ClearField("input_param")
            for name in layer.top:
                layer.input_param.shape.add(dim=shapes.get(name, ()))
        elif looser := _looser_class(layer):  # by way of Python, so that the registry of types never has them
            layer.type, layer.python_param.module, layer.python_param.layer = "Python", __name__, looser.__name__
    return Rewritten(net, original.source, [0] * len(specs), [spec.place for spec in specs])


def _overwrites(spec: LayerSpec) -> bool:
    """Whether it really can work in place, which saves a copy. An unknown type is refused."""
    node = Node(0, spec, TEST, "fp32", allow_python=False)
    return node.traits.overwrites and node.top_names == node.bottom_names[:1]
