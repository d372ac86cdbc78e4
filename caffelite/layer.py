"""Layer: the base class of every layer, and the registry of layer types."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from .blob import Blob, BlobVec
from .errors import ModelError, did_you_mean
from .proto import caffe_pb2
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

    @classmethod
    def _for_net(cls, param: Any, allow_python: bool) -> "Layer":
        return cls()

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


def register_layer(type_name: str) -> Callable[[LayerClass], LayerClass]:
    """A class decorator that makes `type: "type_name"` usable in prototxts. A later class replaces an earlier one."""
    if not isinstance(type_name, str):
        raise TypeError('register_layer takes the type\'s name: write @register_layer("MyType")')

    def register(layer_class: LayerClass) -> LayerClass:
        if not (isinstance(layer_class, type) and issubclass(layer_class, Layer)):
            raise TypeError(f"{layer_class!r} is not a subclass of caffelite.Layer")
        _registry[type_name] = layer_class
        return layer_class

    return register


def layer_type_list() -> list[str]:
    return sorted(_registry)


def _respelt(type_name: str) -> str:
    """As in MyCaffe, case and underscores do not count, unless that leaves a choice or a fork means another layer."""
    if known := explain_type(type_name):
        raise ModelError(f"unknown layer type {type_name!r}. {known}")
    matches = [name for name in _registry if name.replace("_", "").lower() == type_name.replace("_", "").lower()]
    if len(matches) != 1:
        raise ModelError(f"unknown layer type {type_name!r}{did_you_mean(type_name, _registry)}")
    return matches[0]


def create_layer(param: Any, allow_python: bool) -> Layer:
    if param.type not in _registry:
        param.type = _respelt(param.type)
    return _registry[param.type]._for_net(param, allow_python)
