"""convert_annoset, create_label_map and get_image_size."""

import io
import json
import os
from pathlib import Path

import lmdb
import numpy as np
import pytest
from google.protobuf import text_format
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from caffelite.cli import main
from caffelite.proto import caffe_pb2

from .scenes import annotated, samples
from .sets import pictures, png

[IMAGE] = pictures(1, 3, 8, 10)
ROWS = [[2, 0, 0.1, 0.25, 0.5, 1, 0], [2, 1, 0, 0, 0.2, 0.25, 0], [1, 0, 0.5, 0.5, 1, 0.75, 0]]
OBJECTS = ("dog", 1, 2, 5, 8), ("cat", 5, 4, 10, 6), ("dog", 0, 0, 2, 2)


def voc(*objects, size=(10, 8), more=""):
    corners = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
    lines = [f"<object><name>{name}</name>{more}{corners.format(*box)}</object>\n" for name, *box in objects]
    return (
        "<annotation><size><width>{}</width><height>{}</height></size>\n".format(*size)
        + "".join(lines)
        + "</annotation>"
    )


def coco(objects, **more):
    return [{"category_id": name, "bbox": [x, y, right - x, low - y], **more} for name, x, y, right, low in objects]


def one_image(*objects, **more):
    return json.dumps({"image": {"width": 10, "height": 8}, "annotation": coco(objects, **more)})


WHOLE_SET = {
    "images": [{"id": 4, "file_name": "b.png"}, {"id": 9, "file_name": "a 1.png", "width": 10, "height": 8}],
    "categories": [{"id": 17, "name": "cat"}, {"id": 18, "name": "dog"}],
    "annotations": coco([({"cat": 17, "dog": 18}[name], *box) for name, *box in OBJECTS], image_id=9)
    + coco([(17, 0, 0, 1, 1)], image_id=4),
}


@pytest.fixture(autouse=True)
def files(own_folder_and_rank):
    Path("a 1.png").write_bytes(png(IMAGE))
    Path("list.txt").write_text("a 1.png a 1.boxes\n")
    Path("map.txt").write_text("item { name: 'cat' label: 1 } item { name: 'dog' label: 2 }")


def convert(kind, content, *flags):
    Path("a 1.boxes").write_bytes(content.encode())
    detection = "--anno_type=detection", f"--label_type={kind}", "--label_map_file=map.txt"
    return main(["convert_annoset", *detection, *flags, ".", "list.txt", "db"])


def stored():
    with lmdb.open("db", readonly=True, lock=False) as handle, handle.begin() as reading:
        return {key.decode(): caffe_pb2.AnnotatedDatum.FromString(value) for key, value in reading.cursor()}


@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", " \r\n\r\n")])
@pytest.mark.parametrize(
    ("kind", "content"),
    [
        ("xml", voc(*OBJECTS)),
        ("xml", voc(*OBJECTS, size=(0, 0), more="<part><name>paw</name><bndbox/></part><difficult/>")),
        ("xml", voc(*[(f" {name}\n", *np.multiply(box, 2.0)) for name, *box in OBJECTS], size=(20, 16))),
        ("json", one_image(*OBJECTS)),
        ("json", json.dumps(WHOLE_SET, indent=1)),
        ("txt", "2 1 2 5 8\n1\t5 4 10 6\n2 0 0 2.0 2e0"),
    ],
    ids=range(6),
)
def test_every_format_gives_the_same_boxes(kind, content, saved):
    assert convert(kind, saved(content)) == 0
    [(picture, rows)] = samples(annotated(1))
    assert_array_equal(picture, IMAGE)
    assert_allclose(rows, ROWS, rtol=1e-6)
    assert [(key, record.datum.label) for key, record in stored().items()] == [("00000000_a 1.png", -1)]


@pytest.mark.parametrize(
    ("kind", "content"),
    [("xml", voc(OBJECTS[0], more="<difficult>1</difficult>")), ("json", one_image(OBJECTS[0], iscrowd=1))],
)
def test_difficult_boxes_are_marked(kind, content):
    assert convert(kind, content) == 0
    assert samples(annotated(1))[0][1][0, -1] == 1


@pytest.mark.parametrize(("kind", "content"), [("xml", voc()), ("json", one_image()), ("txt", "")])
def test_a_picture_may_have_no_objects_and_even_no_file(kind, content, caplog):
    Path("list.txt").write_text("a 1.png a 1.boxes\nlost.png a 1.boxes\na 1.png lost.boxes\n")
    assert convert(kind, content) == 0
    assert [(each.HasField("type"), len(each.annotation_group)) for each in stored().values()] == [(True, 0)] * 2
    assert f"line 3: there is no .{os.sep}lost.boxes" in caplog.text and "Skipping list.txt: line 2" in caplog.text


@pytest.mark.parametrize(
    ("kind", "content", "message"),
    [
        ("xml", voc(OBJECTS[0], ("cat", 1, 1, 11, 3)), "line 3: the box from (1, 1) to (11, 3) goes outside"),
        ("xml", voc(("cat", -1, 1, 2, 3)), "the box from (-1, 1) to (2, 3) goes outside the picture, which is 10 x 8"),
        ("xml", voc(("cat", 5, 1, 2, 3)), "(5, 1) to (2, 3) ends before it starts"),
        ("xml", voc(("dogs", 1, 1, 2, 3)), "line 2: the class 'dogs' is not in map.txt"),
        ("xml", voc(("cat", "1,5", 1, 2, 3)), "xmin is '1,5', which is not a number"),
        ("xml", voc(("cat", "nan", 1, 2, 3)), "xmin is 'nan'"),
        ("xml", voc(*OBJECTS).replace("<ymax>8</ymax>", ""), "line 2: ymax is missing"),
        ("xml", voc(*OBJECTS, more="<difficult>2</difficult>"), "difficult is '2'"),
        ("xml", voc(*OBJECTS)[:-20], "is not valid XML"),
        ("xml", "<html/>", "starts with <html>"),
        ("xml", voc(size=(8, 10)), "gives the size 8 x 10, but the picture is 10 x 8"),
        ("xml", '<!DOCTYPE a [<!ENTITY pet "cat">]>' + voc(("&pet;", 1, 1, 2, 3)), "the entity 'pet'"),
        ("xml", '<!DOCTYPE a [<!ENTITY pet SYSTEM "map.txt">]>' + voc(("&pet;", 1, 1, 2, 3)), "the entity 'pet'"),
        ("xml", '<!DOCTYPE a SYSTEM "map.txt">' + voc(("cat&pet;", 1, 1, 2, 3)), "the entity 'pet'"),
        ("json", one_image(("cat", 1, 1, 2, 9)), "annotation 1: the box from (1, 1) to (2, 9) goes outside"),
        ("json", one_image((7, 1, 1, 2, 3)), "the class '7' is not in map.txt"),
        ("json", one_image(OBJECTS[0], bbox=[1, 2]), "bbox is [1, 2]"),
        ("json", one_image(*OBJECTS).replace('"annotation"', '"annotations"'), "where 'annotation' is needed"),
        ("json", '{"images": []}', "has 0 images whose file_name fits 'a 1.png'"),
        ("json", one_image((None, 1, 1, 2, 3)), "annotation 1: category_id is missing"),
        ("json", "[" * 100_000, "is not valid JSON"),
        ("txt", "1 1 1 2 3\n3 1 1 2 3", "line 2: the class '3' is not in map.txt"),
        ("txt", "cat 1 1 2 3", "the class 'cat' is not a whole number"),
        ("txt", "1 1 1 2", "'1 1 1 2' is not `class xmin ymin xmax ymax`"),
        ("txt", "1 0.2 0.2 0.3 0.4", "has fractions of the picture"),
    ],
    ids=range(25),
)
def test_a_bad_annotation_is_named_and_leaves_no_database(kind, content, message, capsys):
    assert convert(kind, content) == 1
    assert f".{os.sep}a 1.boxes: " in (error := capsys.readouterr().err) and message in error
    assert not list(Path().glob("db")) + list(Path().glob(".partial*"))


@pytest.mark.parametrize(
    ("flags", "shape"),
    [
        ("--gray --encoded", (1, 8, 10)),
        ("--resize_height=4 --resize_width=6 --encode_type=jpg", (3, 4, 6)),
        ("--min_dim=16", (3, 16, 20)),
        ("--min_dim=16 --max_dim=15", (3, 12, 15)),
        ("--max_dim=50 --shuffle --check_size --check_label", (3, 8, 10)),
    ],
)
def test_resizing_leaves_the_boxes(flags, shape):
    assert convert("xml", voc(*OBJECTS), *flags.split()) == 0
    [(picture, rows)] = samples(annotated(1))
    assert picture.shape == shape
    assert_allclose(rows, ROWS, rtol=1e-6)


@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_a_file_is_stored_as_it_is_only_if_it_is_upright(orientation):
    content, tags = io.BytesIO(), Image.Exif()
    tags[0x112] = orientation
    turned = np.rot90(IMAGE[::-1].transpose(1, 2, 0), {1: 0, 3: 2, 6: 1}[orientation])
    Image.fromarray(turned).save(content, "PNG", exif=tags)
    Path("a 1.png").write_bytes(content.getvalue())
    assert convert("xml", voc(*OBJECTS), "--encoded") == 0
    assert_array_equal(samples(annotated(1))[0][0], IMAGE)
    assert (stored()["00000000_a 1.png"].datum.data == content.getvalue()) == (orientation == 1)


def test_classification_is_the_default(capsys):
    assert main(["convert_annoset", ".", "list.txt", "db"]) == 1
    assert "give --anno_type=detection" in capsys.readouterr().err
    Path("list.txt").write_text("a 1.png 5\n")
    assert main(["convert_annoset", ".", "list.txt", "db"]) == 0
    assert annotated(1).forward()["label"].tolist() == [[[[5]]]]


def test_a_name_with_two_labels_is_refused(capsys):
    Path("map.txt").write_text("item { name: 'cat' label: 1 } item { name: 'cat' label: 2 }")
    assert convert("xml", voc()) == 1
    assert "map.txt: has the name 'cat' twice, with labels 1 and 2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("names", "flags", "items"),
    [
        ('cat\n\nd"o\\g \r\n', [], [("cat", 0, "cat"), ('d"o\\g', 1, 'd"o\\g')]),
        ("\ufeff猫", ["--include_background=true"], [("none_of_the_above", 0, "background"), ("猫", 1, "猫")]),
        ("n01\t7  hot dog", [], [("n01", 7, "hot dog")]),
        ("hot dog, 3,Hot, dog", ["--delimiter=,"], [("hot dog", 3, "Hot, dog")]),
    ],
)
def test_create_label_map(names, flags, items):
    Path("names.txt").write_bytes(names.encode())
    assert main(["create_label_map", *flags, "names.txt", "map.txt"]) == 0
    written = text_format.Parse(Path("map.txt").read_text(encoding="utf-8"), caffe_pb2.LabelMap())
    assert [(item.name, item.label, item.display_name) for item in written.item] == items


@pytest.mark.parametrize("names", ["cat\nhot dog", "cat\ncat", "cat 1\ndog", "cat 1\ndog 0"])
def test_bad_names_leave_the_old_label_map(names, capsys):
    Path("names.txt").write_text(names)
    assert main(["create_label_map", "--include_background", "names.txt", "map.txt"]) == 1
    assert "names.txt: line 2: " in capsys.readouterr().err and "'dog'" in Path("map.txt").read_text()


def test_get_image_size(capsys):
    assert main(["get_image_size", ".", "list.txt", "sizes.txt"]) == 0
    assert Path("sizes.txt").read_text() == "a 1 8 10\n"
    for ids, status in ("a 1 42", 0), ("b 1", 1):
        Path("ids.txt").write_text(ids)
        assert main(["get_image_size", "--name_id_file=ids.txt", ".", "list.txt", "sizes.txt"]) == status
        assert Path("sizes.txt").read_text() == "42 8 10\n"
    assert "ids.txt has no id for 'a 1'" in capsys.readouterr().err
