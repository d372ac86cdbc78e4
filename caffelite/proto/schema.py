"""Message classes built from the shipped descriptor set.

Generated code would tie us to one protobuf version, and the default pool would clash with any other
`caffe.proto` in the process, so the schema lives in a pool of its own.
"""

from importlib import resources
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

POOL = descriptor_pool.DescriptorPool()
for _file in descriptor_pb2.FileDescriptorSet.FromString(
    (resources.files(__package__) / "schema.binpb").read_bytes()
).file:
    POOL.Add(_file)


def message_class(full_name: str) -> Any:
    return message_factory.GetMessageClass(POOL.FindMessageTypeByName(full_name))


def enum_name(message: Any, field: str) -> str:
    """The name of the value that an enum field holds."""
    return message.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number[getattr(message, field)].name


def optional(message: Any, field: str, default: Any = None) -> Any:
    """A field's value if the file sets it, otherwise `default`."""
    return getattr(message, field) if message.HasField(field) else default
