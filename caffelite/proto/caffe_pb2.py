"""The messages and enums of `caffe.proto`, under the names that generated code would give them."""

from typing import TYPE_CHECKING, Any

from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper

from .schema import POOL, message_class

DESCRIPTOR = POOL.FindFileByName("caffe.proto")

globals().update({name: message_class(f"caffe.{name}") for name in DESCRIPTOR.message_types_by_name})
for _name, _enum in DESCRIPTOR.enum_types_by_name.items():
    globals()[_name] = EnumTypeWrapper(_enum)
    globals().update({value.name: value.number for value in _enum.values})

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
