"""Rewriting V1 `layers { type: CONVOLUTION }` and V0 `layers { layer { type: "conv" } }` as today's layers."""

from typing import Any

from ..errors import ModelError, did_you_mean, logger
from . import caffe_pb2
from .schema import enum_name
from .text import Prototxt

# The V1 types whose names are not simply in CamelCase now.
_V1_TYPES = {
    "NONE": "",
    "ABSVAL": "AbsVal",
    "ARGMAX": "ArgMax",
    "BNLL": "BNLL",
    "HDF5_DATA": "HDF5Data",
    "HDF5_OUTPUT": "HDF5Output",
    "LRN": "LRN",
    "MVN": "MVN",
    "RELU": "ReLU",
    "SOFTMAX_LOSS": "SoftmaxWithLoss",
    "TANH": "TanH",
}
# The V0 types that are not simply V1's in lower case.
_V0_TYPES = {"conv": "CONVOLUTION", "images": "IMAGE_DATA", "innerproduct": "INNER_PRODUCT", "pool": "POOLING"}
_V0_MESSAGES = {"conv": "convolution", "images": "image_data", "innerproduct": "inner_product", "pool": "pooling"}
_V0_FIELDS = {
    "biasterm": "bias_term",
    "kernelsize": "kernel_size",
    "meanfile": "mean_file",
    "batchsize": "batch_size",
    "cropsize": "crop_size",
    "shuffle_images": "shuffle",
}
_V0_KEPT = "name", "blobs", "blobs_lr", "weight_decay", "hdf5_output_param"
_V1_PARAM_SPECS = {
    "param": "name",
    "blob_share_mode": "share_mode",
    "blobs_lr": "lr_mult",
    "weight_decay": "decay_mult",
}
_TRANSFORMS = "scale", "mean_file", "crop_size", "mirror"


def upgrade_layers(prototxt: Prototxt) -> None:
    net = prototxt.net
    if net.layer:
        raise ModelError(f"{prototxt.source}: mixes `layer {{ }}` with the V1 form `layers {{ }}`; use one of them")
    paddings: dict[str, Any] = {}  # V0's padding layers by top; each becomes its consumer's pad
    lines = []
    for index, old in enumerate(net.layers):
        place = f"{prototxt.at(index)}: layer {old.name or old.layer.name!r}"
        if old.layer.type == "padding":
            if len(old.bottom) != 1 or len(old.top) != 1:
                raise ModelError(f"{place}: a padding layer takes one bottom and one top")
            paddings[old.top[0]] = old
            continue
        if old.HasField("layer"):
            _absorb_padding(old, paddings, place)
            try:
                _v0_to_v1(old, place)
            except ValueError as error:  # V0 had signed fields where later forms have none
                raise ModelError(f"{place}: {error}") from None
        _v1_to_current(old, net.layer.add())
        lines.append(prototxt.layer_lines[index])
    prototxt.layer_lines[:] = lines
    net.ClearField("layers")


def _set(message: Any, field: str, value: Any) -> None:
    """One number fills a field that has since become repeated."""
    target = getattr(message, field)
    if hasattr(target, "extend"):
        target.extend([value] if isinstance(value, int) else value)
    elif hasattr(target, "CopyFrom"):
        target.CopyFrom(value)
    else:
        setattr(message, field, value)


def _absorb_padding(old: Any, paddings: dict[str, Any], place: str) -> None:
    if padded := [name for name in old.bottom if name in paddings]:
        if old.layer.type not in ("conv", "pool") or len(old.bottom) != 1:
            raise ModelError(f"{place}: only a conv or pool layer with one bottom may follow a padding layer")
        old.layer.pad, old.bottom[0] = paddings[padded[0]].layer.pad, paddings[padded[0]].bottom[0]
    for name in old.top:
        paddings.pop(name, None)


def _v0_to_v1(old: Any, place: str) -> None:
    kind = old.layer.type
    known = {name.lower(): name for name in caffe_pb2.V1LayerParameter.LayerType.keys()} | _V0_TYPES  # noqa: SIM118
    if kind not in known:
        raise ModelError(f"{place}: unknown V0 layer type {kind!r}{did_you_mean(kind, known)}")
    old.type = known[kind]
    settings = getattr(old, f"{_V0_MESSAGES.get(kind, kind)}_param", None)
    for field, value in old.layer.ListFields():
        name = _V0_FIELDS.get(field.name, field.name.removeprefix("det_"))
        if name in _V0_KEPT:
            _set(old, name, value)
        elif name in _TRANSFORMS:
            _set(old.transform_param, name, value)
        elif settings is not None and name in settings.DESCRIPTOR.fields_by_name:
            _set(settings, name, value)
        elif name != "type":
            logger.warning("%s: a %s layer has no setting %s, so it is ignored", place, kind, field.name)


def _v1_to_current(old: Any, new: Any) -> None:
    kind = enum_name(old, "type")
    new.type = _V1_TYPES.get(kind, "".join(word.capitalize() for word in kind.split("_")))
    for field, value in old.ListFields():
        if field.name in _V1_PARAM_SPECS:
            for at, item in enumerate(value):
                setattr(new.param[at] if at < len(new.param) else new.param.add(), _V1_PARAM_SPECS[field.name], item)
        elif field.name not in ("type", "layer"):
            _set(new, field.name, value)
    for settings in new.data_param, new.image_data_param, new.window_data_param:
        for name in filter(settings.HasField, _TRANSFORMS):
            _set(new.transform_param, name, getattr(settings, name))
            settings.ClearField(name)
