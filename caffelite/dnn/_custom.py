"""Layers written for OpenCV: classes with `__init__(params, blobs)`, `getMemoryShapes` and `forward`."""

import contextvars
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..devices.formats import Array
from ..errors import ModelError
from ..layer import Blobs, Layer
from ..proto import blocks

_classes: dict[str, list[type]] = {}
_building: contextvars.ContextVar[list[Any]] = contextvars.ContextVar("custom layers")


def dnn_registerLayer(type: str, layer_class: type) -> None:
    """Run layers of this type through a class, in this module's nets only, from their next pass on."""
    if not all(callable(getattr(layer_class, name, None)) for name in ("getMemoryShapes", "forward")):
        raise ModelError(f"{layer_class!r} needs the methods getMemoryShapes and forward")
    _classes.setdefault(type, []).append(layer_class)


def dnn_unregisterLayer(type: str) -> None:
    """Undo the last registration of this type."""
    del _classes.get(type, [])[-1:]


def registered() -> dict[str, type]:
    return {name: classes[-1] for name, classes in _classes.items() if classes}


@contextmanager
def building() -> Iterator[None]:
    """A net makes its layers from their prototxt alone, so the users' objects wait here until they are picked up."""
    token = _building.set([])
    try:
        yield
    finally:
        _building.reset(token)


def hand_over(param: Any, layer_class: type, blobs: Sequence[Array]) -> None:
    """Turn a LayerParameter into a Python layer that runs the class."""
    waiting = _building.get()
    waiting.append(layer_class(dict(_settings(blocks.widened(param))), tuple(blobs)))
    for field in ("param", "blobs"):
        param.ClearField(field)
    param.type, python = "Python", param.python_param
    python.module, python.layer, python.param_str = __name__, Adapter.__name__, str(len(waiting) - 1)


def _settings(message: Any, nested: bool = False) -> Iterator[tuple[str, Any]]:
    """The fields of all `..._param` blocks, side by side."""
    for field, value in message.ListFields():
        if not nested and not field.name.endswith("_param"):
            continue
        values = list(value) if hasattr(value, "append") else [value]
        if field.message_type:
            yield from _settings(values[0], nested=True)
            continue
        if field.enum_type:
            values = [field.enum_type.values_by_number[number].name for number in values]
        yield field.name, values[0] if len(values) == 1 else tuple(values)


class Adapter(Layer):
    def setup(self, bottom: Blobs, top: Blobs) -> None:
        self._inner = _building.get()[int(self.param_str)]

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        shapes = self._inner.getMemoryShapes([blob.shape for blob in bottom])
        if len(shapes) != len(top):
            raise ModelError(f"getMemoryShapes gave {len(shapes)} shapes for {len(top)} tops")
        for blob, shape in zip(top, shapes):
            blob.reshape(*shape)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        results = self._inner.forward(tuple(blob.data.copy() for blob in bottom))
        if (found := [np.shape(result) for result in results]) != (promised := [blob.shape for blob in top]):
            raise ModelError(f"forward gave shapes {found}, but getMemoryShapes promised {promised}")
        for blob, result in zip(top, results):
            blob.data[...] = result
