"""Writing nets in Python: `layers.X(*bottoms, **settings)` describes a layer, and a NetSpec names the tops."""

import dataclasses
import enum
import functools
import os
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableSequence, Sequence
from typing import Any

import numpy as np
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from .errors import ModelError, did_you_mean
from .layer import layer_class
from .process.plugins import load_plugins
from .proto import blocks, caffe_pb2

__all__ = [
    "Function",
    "Layers",
    "NetSpec",
    "Parameters",
    "Top",
    "assign_proto",
    "layers",
    "param_name_dict",
    "params",
    "to_proto",
]

_INTEGER_TYPES = (
    FieldDescriptor.CPPTYPE_INT32,
    FieldDescriptor.CPPTYPE_INT64,
    FieldDescriptor.CPPTYPE_UINT32,
    FieldDescriptor.CPPTYPE_UINT64,
)


class _UnknownNameError(ModelError, AttributeError):
    """An AttributeError, so that `hasattr`, `copy` and pycaffe scripts' handlers work."""


class _UnknownTopError(_UnknownNameError, KeyError):
    """pycaffe raises a KeyError, even for an attribute."""

    __str__ = ModelError.__str__


class Top:
    """Top number `n` of the layer `fn`."""

    def __init__(self, fn: "Function", n: int) -> None:
        self.fn, self.n = fn, n

    def to_proto(self) -> Any:
        """A NetParameter of the layers that this top needs."""
        return to_proto(self)


class Function:
    """A layer: its type, the tops that it reads, and its settings."""

    def __init__(self, type_name: str, inputs: Sequence[Top], params: Mapping[str, Any]) -> None:
        for index, bottom in enumerate(inputs):
            if not isinstance(bottom, Top):
                raise TypeError(f"{type_name} input {index} is not a Top (type is {type(bottom)})")
        self.type_name, self.inputs, self.params = type_name, inputs, dict(params)
        self.ntop: int = self.params.pop("ntop", 1)
        self.in_place: bool = self.params.pop("in_place", False)
        if not isinstance(self.ntop, int | np.integer) or self.ntop < 0:
            raise ModelError(f"{type_name}: ntop is {self.ntop!r}; it must be a number of tops")
        self.tops = tuple(Top(self, n) for n in range(self.ntop))


class NetSpec:
    """Assigning a top to an attribute or an item gives it, and its layer, that name."""

    tops: OrderedDict[str, Top | Function]

    def __init__(self) -> None:
        vars(self)["tops"] = OrderedDict()

    def __setitem__(self, name: str, top: Top | Function) -> None:
        self.tops[name] = top

    __setattr__ = __setitem__

    def __getitem__(self, name: str) -> Any:
        tops = vars(self).get("tops", {})  # absent while a copy is being made
        if name not in tops:
            raise _UnknownTopError(f"the NetSpec has no top {name!r}{did_you_mean(str(name), tops)}")
        return tops[name]

    def __getattr__(self, name: str) -> Any:
        # The SSD fork's methods. They are looked up here so that a top may still be called "update".
        if name in ("keys", "vals", "update") and name not in self.tops:
            tops = self.tops
            return {"keys": lambda: list(tops), "vals": lambda: list(tops.values()), "update": self._update}[name]
        return self[name]

    def _update(self, /, *given: Any, **tops: Top | Function) -> None:
        """With a name and a dict, change that layer's settings, as the SSD fork does. Otherwise add tops."""
        if len(given) == 2:
            _function_of(self[given[0]], f"the NetSpec's {given[0]!r}").params.update(given[1])
        else:
            self.tops.update(*given, **tops)

    def __delitem__(self, name: str) -> None:
        del self.tops[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.tops)

    def to_proto(self) -> Any:
        """A NetParameter of the layers that the named tops need, in the order of assignment."""
        functions = [_function_of(top, f"the NetSpec's {name!r}") for name, top in self.tops.items()]
        return _net_of(functions, {top: name for name, top in self.tops.items()})


def to_proto(*tops: Top | Function) -> Any:
    """A NetParameter of the layers that the tops need, each named by its type and a number."""
    return _net_of([_function_of(top, f"argument {index} of to_proto") for index, top in enumerate(tops)], {})


def _function_of(top: object, what: str) -> Function:
    if not isinstance(top, Top | Function):
        raise ModelError(f"{what} is a {type(top).__name__}, not a layer's top")
    return top.fn if isinstance(top, Top) else top


def _producers_first(functions: Sequence[Function]) -> list[Function]:
    """Depth first, and without recursion, because a chain may be thousands of layers long."""
    ordered: list[Function] = []
    seen: set[Function] = set()
    stack = [(function, False) for function in reversed(functions)]
    while stack:
        function, ready = stack.pop()
        if ready:
            ordered.append(function)
        elif function not in seen:
            seen.add(function)
            stack += [(function, True), *((bottom.fn, False) for bottom in reversed(function.inputs))]
    return ordered


def _net_of(functions: Sequence[Function], names: dict[Top | Function, str]) -> Any:
    """With a registered block in it, the result is a NetParameter of the schema that knows the block."""
    ordered = _producers_first(functions)
    if any(function.params and not layer_class(function.type_name) for function in ordered):
        load_plugins()
    wide = any(blocks.block_of(each.type_name) or not blocks.names().isdisjoint(each.params) for each in ordered)
    net = (blocks.wide_class(caffe_pb2.NetParameter) if wide else caffe_pb2.NetParameter)()
    written: dict[Function, Any] = {}
    unnamed: Counter[str] = Counter()

    def name_of(item: Top | Function, kind: str) -> str:
        if item not in names:
            unnamed[kind] += 1
            names[item] = f"{kind}{unnamed[kind]}"
        return names[item]

    for function in ordered:
        kind = function.type_name
        bottoms = [written[bottom.fn].top[bottom.n] for bottom in function.inputs]
        tops = bottoms if function.in_place else [name_of(top, kind) for top in function.tops]
        name = name_of(function.tops[0] if function.tops and function not in names else function, kind)
        layer = written[function] = net.layer.add(name=name, type=kind, bottom=bottoms, top=tops)
        try:
            if len(tops) < function.ntop:
                raise ModelError(f"works in place on {len(tops)} bottoms, so it cannot have {function.ntop} tops")
            _apply_settings(layer, function.params)
        except ModelError as error:
            raise type(error)(f"layer {name!r} ({kind}): {error}") from None
    return blocks.widened(blocks.converted(net, caffe_pb2.NetParameter)) if wide else net


def _apply_settings(layer: Any, settings: Mapping[str, Any]) -> None:
    """Each keyword goes to the type's own message if that has such a field, and otherwise to the layer."""
    homes = [*(getattr(layer, field) for field in _own_fields(layer.type)), layer]
    for key, value in settings.items():
        home = next((message for message in homes if key in message.DESCRIPTOR.fields_by_name), None)
        if home is None:
            known = [name for message in homes for name in message.DESCRIPTOR.fields_by_name]
            raise _UnknownNameError(f"has no setting {key!r}{did_you_mean(key, known)}")
        assign_proto(home, key, value)


def _own_fields(type_name: str) -> list[str]:
    """The fields of a LayerParameter that may hold this type's settings."""
    if block := blocks.block_of(type_name):
        return [block.name]
    named_after_it = [f"{stem}_param"] if (stem := _stems().get(type_name)) else []
    read_by_it = getattr(layer_class(type_name), "settings_field", "")
    return [*named_after_it, read_by_it] if read_by_it else named_after_it


@functools.cache
def _stems() -> dict[str, str]:
    stems: dict[str, str] = {}
    for field in caffe_pb2.LayerParameter.DESCRIPTOR.fields:
        if field.name.endswith("_param") and field.message_type:
            stems.setdefault(field.message_type.name.removesuffix("Parameter"), field.name.removesuffix("_param"))
    return stems


def param_name_dict() -> dict[str, str]:
    """For each message of a layer, its name less "Parameter" and its field's name less "_param"."""
    return dict(_stems())


def assign_proto(proto: Any, name: str, val: Any) -> None:
    """Set a field: a dict fills a message, and a sequence or a single value is added to a repeated field."""
    fields = proto.DESCRIPTOR.fields_by_name
    if name not in fields:
        raise _UnknownNameError(f"{proto.DESCRIPTOR.name} has no field {name!r}{did_you_mean(str(name), fields)}")
    field, target = fields[name], getattr(proto, name)
    val = val.tolist() if isinstance(val, np.ndarray) else val
    several = isinstance(val, Iterable) and not isinstance(val, str | bytes | Mapping)
    try:
        if isinstance(target, MutableSequence):
            for item in val if several else [val]:
                if field.message_type:
                    _fill(getattr(proto, name).add(), item)
                else:
                    target.append(_scalar(field, item))
        elif field.message_type:
            _fill(target, val)
        else:
            setattr(proto, name, _scalar(field, val))
    except (TypeError, ValueError) as error:
        raise ModelError(f"{name} cannot be {val!r}: {error}") from None


def _fill(message: Any, settings: Any) -> None:
    if isinstance(settings, Message):
        if settings.DESCRIPTOR.full_name != message.DESCRIPTOR.full_name:
            raise TypeError(f"it takes a {message.DESCRIPTOR.name}")
        message.MergeFromString(settings.SerializePartialToString())
    elif dataclasses.is_dataclass(settings):
        given = {field.name: getattr(settings, field.name) for field in dataclasses.fields(settings) if field.init}
        _fill(message, {name: value for name, value in given.items() if value is not None})
    elif isinstance(settings, Mapping):
        for name, value in settings.items():
            assign_proto(message, name, value)
    else:
        raise TypeError(f"a {message.DESCRIPTOR.name} is written as a dict")


def _scalar(field: Any, value: Any) -> Any:
    """Take what scripts pass and protobuf refuses: NumPy's numbers, paths, `mirror=1`, and `pad=(3 - 1) / 2`."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, enum.Enum) and field.enum_type and value.name in field.enum_type.values_by_name:
        return value.name
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if field.cpp_type == FieldDescriptor.CPPTYPE_BOOL and value in (0, 1):
        return bool(value)
    if field.cpp_type in _INTEGER_TYPES and isinstance(value, int | float) and value % 1 == 0:
        return int(value)
    return value


class Layers:
    """Each attribute describes a layer of that type, and returns its top, a tuple of its tops, or with none itself."""

    def __getattr__(self, type_name: str) -> Callable[..., Any]:
        if type_name.startswith("_"):
            raise AttributeError(type_name)

        def describe(*bottoms: Top, **settings: Any) -> Any:
            function = Function(type_name, bottoms, settings)
            return function.tops[0] if function.ntop == 1 else function.tops or function

        return describe


class _Constants:
    def __init__(self, message: Any) -> None:
        self._message = message

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if hasattr(self._message, name):
            return getattr(self._message, name)
        # An enum that is declared outside the message, as SoftmaxAlgorithm is.
        enums = [field.enum_type for field in self._message.DESCRIPTOR.fields if field.enum_type]
        values = {value.name: value.number for enum in enums for value in enum.values}
        if name not in values:
            message = self._message.DESCRIPTOR.name
            raise _UnknownNameError(f"{message} has no constant {name!r}{did_you_mean(name, values)}")
        return values[name]


class Parameters:
    """The constants of each type's message, as in `params.Pooling.MAX`."""

    def __getattr__(self, type_name: str) -> Any:
        if block := blocks.block_of(type_name):
            return _Constants(type(getattr(blocks.wide_class(caffe_pb2.LayerParameter)(), block.name)))
        if hasattr(caffe_pb2, f"{type_name}Parameter"):
            return _Constants(getattr(caffe_pb2, f"{type_name}Parameter"))
        if fields := _own_fields(type_name):
            return _Constants(type(getattr(caffe_pb2.LayerParameter(), fields[0])))
        raise _UnknownNameError(f"there is no {type_name}Parameter{did_you_mean(type_name, _stems())}")


layers = Layers()
params = Parameters()
