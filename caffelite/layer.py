"""Layer: the base class of every layer, and the registry of layer types."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from .blob import Blob, BlobVec
from .errors import ModelError, did_you_mean
from .process.plugins import load_plugins
from .proto import blocks, caffe_pb2
from .proto.unsupported import explain_type

Blobs = Sequence[Blob]


class Phase(int):
    """0 or 1, as in Caffe. It prints as its name, because Faster R-CNN's layers look up settings by `str(phase)`."""

    def __str__(self) -> str:
        return caffe_pb2.Phase.Name(self)


class Layer:
    """Subclass this and decorate it with `register_layer` to add a type. Your methods run on the host, in NumPy.

    The net sets the attributes below before it calls `setup`.
    """

    type: str
    phase: int
    layer_param: Any  # the layer's LayerParameter
    param_str: str  # python_param.param_str, for settings of your own
    param_str_: str  # the same, under the name that Faster R-CNN's layers use
    settings: Any  # for a type that was registered with a block: that dataclass, as the prototxt fills it
    __blobs: BlobVec | None = None

    def __init__(self, layer_param: Any = None) -> None:
        """The argument is for classes written for Caffe, which pass it on."""

    @property
    def blobs(self) -> BlobVec:
        """The parameters. `setup` or the first `reshape` may call `self.blobs.add_blob(*dims)`."""
        if self.__blobs is None:
            self.__blobs = BlobVec()
        return self.__blobs

    @blobs.setter
    def blobs(self, blobs: Blobs) -> None:
        self.blobs[:] = blobs

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        """Called once: read the settings and create the parameters."""

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        """Give the tops their shapes. Called after `setup` and before every forward pass."""

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        """Write each top's data."""
        raise ModelError(f"{type(self).__name__} defines no forward pass")

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        """Overwrite the diff of each bottom for which `propagate_down` is true, and add to the parameters' diffs."""
        raise ModelError(f"{type(self).__name__} defines no backward pass")


_registry: dict[str, type[Layer]] = {}
LayerClass = TypeVar("LayerClass", bound=type[Layer])


def register_layer(type_name: str, **block: type) -> Callable[[LayerClass], LayerClass]:
    """A class decorator that makes `type: "type_name"` usable in prototxts. A later class replaces an earlier one.

    With `some_param=SomeDataclass`, prototxts may hold `some_param { ... }`, which arrives as `self.settings`.
    """
    if not isinstance(type_name, str):
        raise TypeError('register_layer takes the type\'s name: write @register_layer("MyType")')

    def register(layer_class: LayerClass) -> LayerClass:
        if not (isinstance(layer_class, type) and issubclass(layer_class, Layer)):
            raise TypeError(f"{layer_class!r} is not a subclass of caffelite.Layer")
        blocks.declare(type_name, block)
        _registry[type_name] = layer_class
        return layer_class

    return register


def layer_type_list() -> list[str]:
    return sorted(_registry)


def layer_class(type_name: str) -> type[Layer] | None:
    return _registry.get(type_name)


def _spelt(type_name: str) -> str | None:
    """As in MyCaffe, case and underscores do not count, unless that leaves a choice or a fork means another layer."""
    if type_name in _registry:
        return type_name
    matches = [name for name in _registry if name.replace("_", "").lower() == type_name.replace("_", "").lower()]
    matches = [name for name in matches if not getattr(_registry[name], "spelt_exactly", False)]
    return matches[0] if len(matches) == 1 and not explain_type(type_name) else None


def spelt_class(type_name: str) -> type[Layer] | None:
    return layer_class(_spelt(type_name) or type_name)


def create_layer(param: Any, allow_python: bool) -> Layer:
    """A class whose type stands for several picks one in `instance_for`."""
    if allow_python and not _spelt(param.type):
        load_plugins()
    if not (name := _spelt(param.type)):
        hint = f". {known}" if (known := explain_type(param.type)) else did_you_mean(param.type, _registry)
        raise ModelError(f"unknown layer type {param.type!r}{hint}")
    param.type, found = name, _registry[name]
    return found.instance_for(param, allow_python) if hasattr(found, "instance_for") else found()
