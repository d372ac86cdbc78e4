import importlib
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ... import ops
from ...devices.formats import Array
from ...layer import register_layer
from ..functions import FunctionLayer

_LINEAR, _CUBIC = math.sqrt(2 / math.pi), math.sqrt(2 / math.pi) * 0.044715
_FLAT = 40.0  # beyond this the share is exactly 0 or 1, and a cube might overflow


@dataclass(frozen=True)
class GeluSettings:
    enable_bert_version: bool = False


@register_layer("GELU", gelu_param=GeluSettings)
class GELULayer(FunctionLayer):
    """y = x times the share of a normal distribution below x. `enable_bert_version` approximates that with tanh."""

    def _share(self, x: Array) -> Array:
        if self.settings.enable_bert_version:
            return 0.5 + 0.5 * self.xp.tanh(x * (_LINEAR + _CUBIC * x * x))
        return importlib.import_module("scipy.special" if self.xp is np else "cupyx.scipy.special").ndtr(x)

    def _value(self, x: Array) -> Array:
        return x * self._share(x)

    def _slope(self, x: Array) -> Array:
        x = self.xp.clip(x, -_FLAT, _FLAT)
        share = self._share(x)
        if self.settings.enable_bert_version:
            return share + 2 * x * share * (1 - share) * (_LINEAR + 3 * _CUBIC * x * x)
        return share + x * self.xp.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)

    def op(self) -> ops.Op:
        return ops.Function("TanhGELU" if self.settings.enable_bert_version else "GELU")

    def onnx(self, *bottom: Any) -> Any:
        x = bottom[0]
        if self.settings.enable_bert_version:
            return x * (0.5 + 0.5 * (x * (_LINEAR + _CUBIC * x * x)).op("Tanh"))
        return x * (0.5 + 0.5 * (x * math.sqrt(0.5)).op("Erf"))
