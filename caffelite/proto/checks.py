"""What no layer's settings may hold, whatever its type."""

import math
from typing import Any

from google.protobuf.message import Message

from ..errors import ModelError

_MAY_BE_NAN = "blobs", "value"  # stored weights, and the constant filler
# Settings in blocks that many types share, and the types that obey them. Any other would ignore them in silence.
_ONLY_FOR = {
    ("loss_param", "class_balanced"): ["SigmoidCrossEntropyLoss"],
    ("transform_param", "scale_factors"): ["DenseImageData", "ImageLabelmapData", "ImageSegData"],
    ("image_data_param", "label_size"): ["ImageData"],
    ("image_data_param", "label_type"): ["ImageSegData"],
    ("image_data_param", "ignore_label"): ["ImageSegData"],
}


def check_settings(layer: Any) -> None:
    """For a LayerParameter."""
    if missing := layer.FindInitializationErrors():
        raise ModelError(f"{' and '.join(missing)} must be set")
    if layer.loss_param.loss_scale != 1:
        raise ModelError(f"MyCaffe's loss_scale is {layer.loss_param.loss_scale:g}; it must be 1. Use loss_weight")
    for (block, name), types in _ONLY_FOR.items():
        if layer.type not in types and any(field.name == name for field, _ in getattr(layer, block).ListFields()):
            raise ModelError(f"{name} in {block} is only for {', '.join(types)}")
    _refuse_nan(layer)


def _refuse_nan(message: Any) -> None:
    for field, given in message.ListFields():
        if field.name in _MAY_BE_NAN:
            continue
        for value in given if hasattr(given, "extend") else [given]:
            if isinstance(value, Message):
                _refuse_nan(value)
            elif isinstance(value, float) and math.isnan(value):
                raise ModelError(f"{field.name} is nan; it must be a number")
