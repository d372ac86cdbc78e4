"""A picture's annotation file: VOC's XML, COCO's JSON, or lines of text."""

import functools
import json
import math
import os
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from xml.etree import ElementTree
from xml.parsers import expat

from ...errors import CaffeliteError, DataError, did_you_mean, logger
from ...process.files import read_file
from ..lists import read_lines, whole_number
from .objects import Box

_LARGEST_XML, _LARGEST_JSON = 1 << 26, 1 << 30
_SLACK = 0.02  # pixels: COCO rounds a box's corner and its size separately
_CORNERS = "xmin", "ymin", "xmax", "ymax"
_FLAGS = {"": False, "0": False, "false": False, "unspecified": False, "1": True, "true": True}


class _Object(NamedTuple):
    place: str
    names: tuple[str, ...]  # any of which the label map may have
    corners: Sequence[float]  # in pixels
    difficult: bool


_Stated = tuple[Any, Any]  # the width and height that a file gives, or None for either


def _number(value: Any, what: str) -> float:
    if value is None:
        raise DataError(f"{what} is missing")
    try:
        if math.isfinite(number := float(value)) and not isinstance(value, bool):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise DataError(f"{what} is {str(value).strip()[:200]!r}, which is not a number")


def _flag(value: Any, what: str) -> bool:
    word = "" if value is None else str(value).strip().lower()
    if (flag := _FLAGS.get(str(whole_number(word)) if word[:1].isdigit() else word)) is None:
        raise DataError(f"{what} is {word[:200]!r}; it must be 0 or 1")
    return flag


def _refuse_entity(name: str, *_: object) -> None:
    raise DataError(f"uses the entity {name[:200]!r}, and entities are not allowed")


def _read_xml(content: bytes) -> tuple[_Stated, list[_Object]]:
    builder, parser = ElementTree.TreeBuilder(), expat.ParserCreate()
    lines: dict[ElementTree.Element, int] = {}

    def start(tag: str, attributes: dict[str, str]) -> None:
        lines[builder.start(tag, attributes)] = parser.CurrentLineNumber

    parser.StartElementHandler, parser.EndElementHandler = start, builder.end
    parser.CharacterDataHandler = builder.data
    parser.EntityDeclHandler = parser.SkippedEntityHandler = _refuse_entity
    try:
        parser.Parse(content, True)
    except (expat.ExpatError, ValueError, LookupError) as error:  # the last two are for encodings
        raise DataError(f"is not valid XML: {error}; is --label_type right?") from None
    if (root := builder.close()).tag != "annotation":
        raise DataError(f"starts with <{root.tag[:200]}>, where VOC's format has <annotation>")
    objects = []
    for element in root.findall("object"):
        place = f"line {lines[element]}"
        if not (name := element.findtext("name", "").strip()):
            raise DataError(f"{place}: the object has no name")
        difficult = _flag(element.findtext("difficult"), f"{place}: difficult")
        if not (boxes := element.findall("bndbox")):
            raise DataError(f"{place}: the {name[:200]!r} has no bndbox")
        for box in boxes:
            corners = [_number(box.findtext(corner), f"line {lines[box]}: {corner}") for corner in _CORNERS]
            objects.append(_Object(place, (name,), corners, difficult))
    return (root.findtext("size/width"), root.findtext("size/height")), objects


def _read_text(path: str) -> Iterator[_Object]:
    for number, text in read_lines(path, may_be_empty=True):
        place, (label, *words) = f"line {number}", text.split()
        if len(words) != 4:
            raise DataError(f"{place}: {text[:200]!r} is not `class xmin ymin xmax ymax`")
        corners = [_number(word, f"{place}: {name}") for word, name in zip(words, _CORNERS)]
        if max(corners) <= 1 and any(corner % 1 for corner in corners):
            raise DataError(f"{place}: {text[:200]!r} has fractions of the picture, and corners in pixels are needed")
        yield _Object(place, (label,), corners, False)


def _dictionaries(document: dict[str, Any], key: str) -> list[dict[str, Any]]:
    found = document.get(key, [])
    if not isinstance(found, list) or not all(isinstance(each, dict) for each in found):
        raise DataError(f"{key!r} must be a list of objects, not {str(found)[:200]}")
    return found


class _Coco:
    """A whole data set's file, or one picture's part of it as the fork's scripts write."""

    def __init__(self, content: bytes) -> None:
        try:
            document = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise DataError(f"is not valid JSON: {error}") from None
        if not isinstance(document, dict) or not ("images" in document or isinstance(document.get("image"), dict)):
            raise DataError("has neither COCO's 'images' nor one 'image'")
        self._only = None if "images" in document else document["image"]
        key, other = ("annotations", "annotation") if self._only is None else ("annotation", "annotations")
        if other in document and key not in document:
            raise DataError(f"has {other!r}, where {key!r} is needed")
        self._names = {str(each.get("id")): str(each.get("name")) for each in _dictionaries(document, "categories")}
        self._images: dict[str, list[dict[str, Any]]] = {}
        for image in _dictionaries(document, "images"):
            self._images.setdefault(os.path.basename(str(image.get("file_name"))), []).append(image)
        self._annotations: dict[str | None, list[tuple[int, dict[str, Any]]]] = {}
        for number, each in enumerate(_dictionaries(document, key), 1):
            for field in ("category_id", "image_id") if self._only is None else ("category_id",):
                if each.get(field) is None:
                    raise DataError(f"annotation {number}: {field} is missing")
            each.pop("segmentation", None)  # most of the memory
            owner = str(each.get("image_id")) if self._only is None else None
            self._annotations.setdefault(owner, []).append((number, each))

    def _image(self, name: str) -> dict[str, Any]:
        found = self._images.get(os.path.basename(name), [])
        if len(found) > 1:
            found = [image for image in found if f"/{name}".endswith(f"/{image['file_name']}")]
        if len(found) != 1:
            raise DataError(f"has {len(found)} images whose file_name fits {name[:200]!r}")
        return found[0]

    def of(self, name: str) -> tuple[_Stated, list[_Object]]:
        image = self._image(name) if self._only is None else self._only
        objects = []
        for number, each in self._annotations.get(str(image.get("id")) if self._only is None else None, ()):
            place, box, category = f"annotation {number}", each.get("bbox"), str(each.get("category_id")).strip()
            if not isinstance(box, list) or len(box) != 4:
                raise DataError(f"{place}: bbox is {str(box)[:200]}; it must be [x, y, width, height]")
            x, y, width, height = (_number(value, f"{place}: a value of bbox") for value in box)
            names = (self._names[category], category) if category in self._names else (category,)
            crowd = _flag(each.get("iscrowd"), f"{place}: iscrowd")
            objects.append(_Object(place, names, (x, y, x + width, y + height), crowd))
        return (image.get("width"), image.get("height")), objects


class AnnotationReader:
    """`kind` is "xml", "json" or "txt". Text gives classes by number, and so needs no `labels`."""

    def __init__(self, kind: str, labels: dict[str, int] | None, label_map: str) -> None:
        self._kind, self._labels, self._label_map = kind, labels, label_map
        self._lock = threading.Lock()  # or each thread would parse a data set's one large file
        self._coco = functools.lru_cache(maxsize=8)(lambda path: _Coco(self._content(path, _LARGEST_JSON)))

    @staticmethod
    def _content(path: str, limit: int) -> bytes:
        return read_file(path, limit, "is it an annotation?")

    def boxes(self, path: str, image_name: str, width: int, height: int) -> list[Box]:
        try:
            if self._kind == "xml":
                stated, objects = _read_xml(self._content(path, _LARGEST_XML))
            elif self._kind == "json":
                with self._lock:
                    stated, objects = self._coco(path).of(image_name)
            else:
                stated, objects = (None, None), list(_read_text(path))
            size = self._size(path, stated, width, height)
            return [Box(self._label(each), self._fractions(each, *size), each.difficult) for each in objects]
        except CaffeliteError as error:
            raise DataError(f"{path}: {str(error).removeprefix(f'{path}: ')}") from None

    @staticmethod
    def _size(path: str, stated: _Stated, width: int, height: int) -> tuple[float, float]:
        """Boxes drawn on a larger or smaller copy still fit. Some tools write 0 for a size that they do not know."""
        across, down = (_number(value or 0, f"the {name}") for value, name in zip(stated, ("width", "height")))
        if (across, down) in ((0, 0), (width, height)):
            return width, height
        problem = f"gives the size {across:g} x {down:g}, but the picture is {width} x {height}"
        if min(across, down) <= 0:
            raise DataError(problem)
        if (down, across) == (width, height):
            raise DataError(f"{problem}; was it turned, perhaps by its EXIF orientation?")
        logger.warning("%s: %s; the boxes are scaled to fit", path, problem)
        return across, down

    def _label(self, found: _Object) -> int:
        name = found.names[0]
        if self._kind == "txt":
            if (label := whole_number(name)) is None or label < 0:
                raise DataError(f"{found.place}: the class {name[:200]!r} is not a whole number from 0 on")
            if self._labels is None or label in self._labels.values():
                return label
        elif self._labels and (known := [each for each in found.names if each in self._labels]):
            return self._labels[known[0]]
        hint = did_you_mean(name[:200], self._labels or ())
        raise DataError(f"{found.place}: the class {name[:200]!r} is not in {self._label_map}{hint}")

    @staticmethod
    def _fractions(found: _Object, width: float, height: float) -> tuple[float, ...]:
        xmin, ymin, xmax, ymax = found.corners
        box = f"{found.place}: the box from ({xmin:g}, {ymin:g}) to ({xmax:g}, {ymax:g})"
        if xmin > xmax or ymin > ymax:
            raise DataError(f"{box} ends before it starts")
        if max(-xmin, -ymin, xmax - width, ymax - height) > _SLACK:
            raise DataError(f"{box} goes outside the picture, which is {width:g} x {height:g}")
        return tuple(min(max(corner / side, 0), 1) for corner, side in zip(found.corners, (width, height) * 2))
