"""Label maps: text files that give each class a name and a number."""

from typing import Any

from ...errors import DataError
from ...proto import caffe_pb2
from ...proto.text import parse_message, read_text


def read_label_map(path: str) -> list[Any]:
    """Its items."""
    parse_message(read_text(path), path, label_map := caffe_pb2.LabelMap(), allow_python=False)
    if not label_map.item:
        raise DataError(f"{path}: has no classes")
    for number, item in enumerate(label_map.item, 1):
        if not item.HasField("label"):
            raise DataError(f"{path}: item {number}, {item.name[:200]!r}, has no label")
    return list(label_map.item)


def labels_by_name(path: str, strict: bool) -> dict[str, int]:
    """A name may come twice only with one label, and if `strict`, not even so."""
    labels: dict[str, int] = {}
    for item in read_label_map(path):
        if (name := item.name.strip()) in labels and (strict or labels[name] != item.label):
            raise DataError(f"{path}: has the name {name[:200]!r} twice, with labels {labels[name]} and {item.label}")
        labels[name] = item.label
    return labels
