"""What no layer's settings may hold, whatever its type."""

import math
from typing import Any

from google.protobuf.message import Message

from ..errors import ModelError

_MAY_BE_NAN = "blobs", "value"  # stored weights, and the constant filler


def check_settings(layer: Any) -> None:
    """For a LayerParameter."""
    if missing := layer.FindInitializationErrors():
        raise ModelError(f"{' and '.join(missing)} must be set")
    if layer.loss_param.loss_scale != 1:
        raise ModelError(f"MyCaffe's loss_scale is {layer.loss_param.loss_scale:g}; it must be 1. Use loss_weight")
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
