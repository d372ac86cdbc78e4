"""`*_param` blocks that layer types bring with them, as dataclasses.

The shipped schema never changes. A copy of it with the blocks added parses and prints text, and messages cross between
the two as bytes, in which a block is an unknown field. A field's number follows from its name alone, so what was stored
stays readable when a dataclass gains, loses or reorders fields.
"""

import collections.abc
import dataclasses
import enum
import functools
import types
import typing
import zlib
from typing import Any, NamedTuple

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import FieldDescriptorProto as Field
from google.protobuf.message import Message

from ..errors import ModelError, did_you_mean
from . import caffe_pb2

_FIRST_NUMBER, _NUMBERS = 100_000, 500_000_000
_SCALARS = {bool: Field.TYPE_BOOL, int: Field.TYPE_INT64, float: Field.TYPE_DOUBLE, str: Field.TYPE_STRING}
_ALIKE = {Field.TYPE_FLOAT: Field.TYPE_DOUBLE, **dict.fromkeys([Field.TYPE_INT32, Field.TYPE_UINT32], Field.TYPE_INT64)}
_SEQUENCES = {list: list, tuple: tuple, collections.abc.Sequence: tuple}


class Block(NamedTuple):
    name: str
    settings: type


class _Kind(NamedTuple):
    item: Any
    sequence: type | None = None
    choices: tuple[Any, ...] = ()


_by_type: dict[str, Block | None] = {}  # every registered layer type, the latest last


def _kind(hint: Any, place: str) -> _Kind:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union) and len(parts) == 2 and type(None) in parts:
        return _kind(next(part for part in parts if part is not type(None)), place)
    if origin in _SEQUENCES and len(set(parts) - {...}) == 1 and not (item := _kind(parts[0], place)).sequence:
        return item._replace(sequence=_SEQUENCES[origin])
    if origin is typing.Literal and len(set(map(type, parts))) == 1 and type(parts[0]) in _SCALARS:
        return _Kind(type(parts[0]), choices=parts)
    if hint in _SCALARS or (
        isinstance(hint, type)
        and (issubclass(hint, enum.Enum) or dataclasses.is_dataclass(hint) or hint.__module__ == caffe_pb2.__name__)
    ):
        return _Kind(hint)
    raise TypeError(
        f"{place} is a {hint!r}; a setting is an int, float, bool, str, Literal, Enum, dataclass or message of "
        "caffe_pb2, or a list or tuple of one of those"
    )


@functools.cache
def _kinds(settings: type) -> dict[str, _Kind]:
    hints = typing.get_type_hints(settings)
    names = (field.name for field in dataclasses.fields(settings) if field.init)
    return {name: _kind(hints[name], f"{settings.__name__}.{name}") for name in names}


def declare(type_name: str, blocks: dict[str, Any]) -> None:
    if len(blocks) > 1:
        raise TypeError(f"a layer type has one block of its own, not {', '.join(blocks)}")
    block = next((Block(*pair) for pair in blocks.items()), None)
    if block:
        if not block.name.endswith("_param"):
            raise TypeError(f"a block's name ends in _param, and {block.name!r} does not")
        if not (isinstance(block.settings, type) and dataclasses.is_dataclass(block.settings)):
            raise TypeError(f"{block.name} must be a dataclass, not {block.settings!r}")
        kinds = _kinds(block.settings).values()
        others = [each for name, each in _by_type.items() if each and name != type_name]
        known = {*caffe_pb2.LayerParameter.DESCRIPTOR.fields_by_name, *(each.name for each in others)}
        if block.name in known or any(kind.item not in _SCALARS for kind in kinds):
            _pool_with((block, *others))  # so that a clash shows now
    _by_type.pop(type_name, None)
    _by_type[type_name] = block


def is_registered(type_name: str) -> bool:
    return type_name in _by_type


def block_of(type_name: str) -> Block | None:
    return _by_type.get(type_name)


def names() -> set[str]:
    return {block.name for block in _by_type.values() if block}


def _number(name: str) -> int:
    return _FIRST_NUMBER + zlib.crc32(name.encode()) % _NUMBERS


def _add_fields(message: Any, path: str, settings: type, around: tuple[type, ...] = ()) -> None:
    """Where two types have blocks of one name, or the schema has one too, the message gets the fields of all."""
    if settings in around:
        raise TypeError(f"{settings.__name__} contains itself, and blocks cannot")
    present = {field.name: field for field in message.field}
    for name, (item, sequence, _) in _kinds(settings).items():
        label = Field.LABEL_REPEATED if sequence else Field.LABEL_OPTIONAL
        code = _SCALARS.get(item) or (Field.TYPE_ENUM if issubclass(item, enum.Enum) else Field.TYPE_MESSAGE)
        if old := present.get(name):
            if (_ALIKE.get(old.type, old.type), old.label == Field.LABEL_REPEATED) != (code, bool(sequence)):
                raise TypeError(f"{settings.__name__}.{name}: another block of that name gives it another type")
            continue
        field = message.field.add(name=name, number=_number(name), label=label, type=code)
        if item in _SCALARS:
            continue
        if issubclass(item, Message):
            field.type_name = f".{item.DESCRIPTOR.full_name}"
            continue
        inner = message.nested_type.add(name=f"{name.title()}_")
        field.type_name = f"{path}.{inner.name}"
        if code == Field.TYPE_MESSAGE:
            _add_fields(inner, field.type_name, item, (*around, settings))
        else:  # in a message of its own, because enums side by side may not share a value's name
            inner.enum_type.add(name="Value", value=[{"name": key, "number": _number(key)} for key in item.__members__])
            field.type_name += ".Value"


@functools.lru_cache(maxsize=1)
def _pool_with(blocks: tuple[Block, ...]) -> Any:
    file = descriptor_pb2.FileDescriptorProto()
    caffe_pb2.DESCRIPTOR.CopyToProto(file)
    messages = {f".caffe.{message.name}": message for message in file.message_type}
    layer = messages[".caffe.LayerParameter"]
    for name, settings in blocks:
        path = next((field.type_name for field in layer.field if field.name == name), "")
        if not path:
            title = name.removesuffix("_param").title().replace("_", "") + "Parameter"
            while (path := f".caffe.{title}") in messages:
                title += "_"
            messages[path] = file.message_type.add(name=title)
            layer.field.add(name=name, number=_number(name), label=Field.LABEL_OPTIONAL, type=Field.TYPE_MESSAGE)
            layer.field[-1].type_name = path
        _add_fields(messages[path], path, settings)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


def pool() -> Any:
    return _pool_with(tuple(filter(None, reversed(_by_type.values()))))


def wide_class(message_class: Any) -> Any:
    return message_factory.GetMessageClass(pool().FindMessageTypeByName(message_class.DESCRIPTOR.full_name))


def converted(message: Any, message_class: Any) -> Any:
    return message_class.FromString(message.SerializePartialToString())


def widened(message: Any) -> Any:
    """A copy in which the blocks are fields, and print. The message itself if it holds none."""
    known = type(message)()
    known.CopyFrom(message)
    known.DiscardUnknownFields()
    same = len(known.SerializePartialToString()) == len(message.SerializePartialToString())
    return message if same else converted(message, wide_class(message))


def read_block(layer: Any) -> Any:
    """The dataclass for a LayerParameter's block, or None if its type has none."""
    if not (block := block_of(layer.type)):
        return None
    return _read(getattr(converted(layer, wide_class(layer)), block.name), block.settings, block.name)


def _read(message: Any, settings: type, place: str) -> Any:
    kinds, values = _kinds(settings), {}
    for field, given in message.ListFields():
        if field.name not in kinds:
            raise ModelError(f"its {place} has no field {field.name!r}{did_you_mean(field.name, kinds)}")
        kind, name = kinds[field.name], f"{place}.{field.name}"
        items = [_item(field, each, kind, name) for each in (given if kind.sequence else [given])]
        values[field.name] = kind.sequence(items) if kind.sequence else items[0]
    for field in dataclasses.fields(settings):
        if field.init and field.name not in values and field.default is field.default_factory is dataclasses.MISSING:
            raise ModelError(f"{place}.{field.name} must be set")
    try:
        return settings(**values)
    except ValueError as error:  # from its __post_init__
        raise ModelError(f"{place}: {error}") from error


def _item(field: Any, value: Any, kind: _Kind, place: str) -> Any:
    if field.message_type:
        return converted(value, kind.item) if issubclass(kind.item, Message) else _read(value, kind.item, place)
    choices = kind.choices
    if field.enum_type:
        value, choices = field.enum_type.values_by_number[value].name, tuple(kind.item.__members__)
    if choices and value not in choices:
        known = list(map(str, choices))
        raise ModelError(f"{place} is {value!r}; it must be one of {', '.join(known)}{did_you_mean(str(value), known)}")
    return kind.item[value] if field.enum_type else value
