"""Looking at a training net without its data, and at its samples."""

from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from caffelite.cli import main

from ..nets import layer
from .scenes import annotated_layer, record
from .sets import feed, pictures, write_database, write_mean, write_records

HEAD = layer("fc", "InnerProduct", "x", "fc", "inner_product_param { num_output: 5 }")
GAP, SIDE = 8, 224


def sheet_of(model, *flags):
    """The first tile of a sheet."""
    Path("net.prototxt").write_text(model)
    assert main(["draw_samples", "net.prototxt", "sheet.png", *flags]) == 0
    return np.asarray(Image.open("sheet.png"))[GAP : GAP + SIDE + 16, GAP : GAP + SIDE]


@pytest.mark.parametrize("kind", ["Data", "ImageData", "HDF5Data", "WindowData"])
def test_summary_and_draw_need_no_data_given_a_shape(kind, capsys):
    model = feed(kind, 2, transform='mean_file: "lost"') + HEAD + layer("loss", "SoftmaxWithLoss", "fc label", "loss")
    Path("net.prototxt").write_text(model)
    assert main(["summary", "net.prototxt", "--phase", "TRAIN"]) == 1
    assert main(["summary", "net.prototxt", "--phase", "TRAIN", "--shape", "7,3,9,9"]) == 0
    assert "7x5" in capsys.readouterr().out
    assert main(["draw", "net.prototxt", "net.dot", "--shape", "x=7,3,9,9"]) == 0
    assert "7x3x9x9" in (drawing := Path("net.dot").read_text()) and kind in drawing and "Input" not in drawing


@pytest.mark.parametrize(("flags", "label"), [([], "1x1x1x8"), (["--shape", "label=1,1,6,8"], "1x1x6x8")])
def test_a_labels_shape_is_its_types_unless_given(flags, label, capsys):
    Path("net.prototxt").write_text(annotated_layer(2) + HEAD + layer("copy", "ReLU", "label", "copy"))
    assert main(["summary", "net.prototxt", "--shape", "7,3,9,9", *flags]) == 0
    assert label in capsys.readouterr().out
    assert main(["summary", "net.prototxt", "--shape", "7,3,9,9", "--shape", "y=1"]) == 1
    assert "no input 'y'" in capsys.readouterr().err


@pytest.mark.parametrize(
    "transform", ["", "mean_value: [9, 120, 30] scale: 0.01", 'mean_file: "mean.binaryproto" color_order: RGB']
)
def test_a_sheet_shows_the_pictures_in_their_own_colours(transform):
    images = pictures(3, 3, 7, 7)
    write_database(images)
    write_mean(pictures(1, 3, 7, 7, seed=1)[0])
    tile = sheet_of(feed("Data", 2, transform=transform) + layer("later", "NoSuchType", "x", "y"), "--count", "5")
    assert_array_equal(tile[:SIDE:32, ::32], images[0, ::-1].transpose(1, 2, 0))
    assert Image.open("sheet.png").width == 3 * (SIDE + GAP) + GAP


def test_a_sheet_has_each_box_where_it_is_and_any_name_as_text():
    write_records([record(np.full((3, 8, 8), 100, np.uint8), [(1, 2, 4, 6, 7)])])
    Path("map.txt").write_text(r'item { label: 1 name: "<b>\n\000{0}%s\347\214\253" }')
    plain, named = (sheet_of(annotated_layer(1, own=own))[:SIDE] for own in ("", 'label_map_file: "map.txt"'))
    ys, xs = np.nonzero((plain != 100).any(2))
    assert_allclose([xs.min(), ys.min() + 14, xs.max(), ys.max()], np.array([2, 4, 6, 7]) * SIDE / 8, atol=1.5)
    changed = np.nonzero((plain != named).any(2))[0]
    assert len(changed) and np.ptp(changed) < 16  # one line


def test_a_sheet_tints_the_classes_of_a_label_map():
    with h5py.File("0.h5", "w") as file:
        file["x"], file["label"] = np.full((1, 1, 8, 8), 100.0), [[[[0, 1], [2, 1]]]]
    Path("tables.txt").write_text("0.h5")
    (plain, first), (second, again) = sheet_of(feed("HDF5Data", 1))[50:200:100, 50:200:100].tolist()
    assert plain == [100] * 3 and first == again and len({*map(tuple, (plain, first, second))}) == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("sheet.svg", "ends in .png or .jpg"),
        ("sheet.png --layer fed", "no data layer 'fed'"),
        ("sheet.png --count 1000", "the limit is 400"),
        ("sheet.png", "has shape (2, 5), which is not one of pictures"),
    ],
)
def test_what_cannot_be_drawn(arguments, message, capsys):
    Path("net.prototxt").write_text(layer("feed", "DummyData", "", "x", "dummy_data_param { shape { dim: [2, 5] } }"))
    assert main(["draw_samples", "net.prototxt", *arguments.split()]) == 1
    assert message in capsys.readouterr().err
