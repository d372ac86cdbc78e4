"""Bringing old spellings of a net or a solver up to date."""

from typing import Any

from ..errors import ModelError
from . import caffe_pb2
from .old_layers import upgrade_layers
from .schema import enum_name
from .text import Prototxt

_LEGACY_AXES = 4
SOLVER_TYPES = "SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam", "AdamW"
_TYPES_IN_CAPITALS = {name.upper(): name for name in SOLVER_TYPES}


def upgrade(prototxt: Prototxt) -> None:
    if prototxt.net.layers:
        upgrade_layers(prototxt)
    _upgrade_inputs(prototxt)
    for layer in prototxt.net.layer:
        if layer.phase == caffe_pb2.RUN:
            layer.phase = caffe_pb2.TEST


def upgrade_solver(solver: Any, source: str) -> None:
    if solver.type in _TYPES_IN_CAPITALS and solver.HasField("type"):  # as MyCaffe writes them
        solver.type = _TYPES_IN_CAPITALS[solver.type]
    if not solver.HasField("solver_type"):
        return
    if solver.HasField("type"):
        raise ModelError(f"{source}: give `type` or the older `solver_type`, not both")
    solver.type = _TYPES_IN_CAPITALS[enum_name(solver, "solver_type")]
    solver.ClearField("solver_type")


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
