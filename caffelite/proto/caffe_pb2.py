"""The messages and enums of `caffe.proto`, under the names that generated code would give them."""

from typing import TYPE_CHECKING, Any

from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper

from .schema import POOL, message_class

DESCRIPTOR = POOL.FindFileByName("caffe.proto")

for _name in DESCRIPTOR.message_types_by_name:
    globals()[_name] = message_class(f"caffe.{_name}")
    globals()[_name].__module__ = __name__  # or pickle names any module that has imported the class
for _name, _enum in DESCRIPTOR.enum_types_by_name.items():
    globals()[_name] = EnumTypeWrapper(_enum)
    globals().update({value.name: value.number for value in _enum.values})

__all__ = [
    "DESCRIPTOR",
    *DESCRIPTOR.message_types_by_name,
    *DESCRIPTOR.enum_types_by_name,
    *(value.name for enum in DESCRIPTOR.enum_types_by_name.values() for value in enum.values),
]

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
