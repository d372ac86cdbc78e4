"""DetectionEvaluate, and DetectionOutput's result files."""

import json
from pathlib import Path

import numpy as np
import pytest

import caffelite
from caffelite import dnn

from ...nets import assert_close, build, inputs, layer
from .running import one_layer

LEFT, RIGHT = [0, 0, 0.25, 0.5], [0.5, 0.5, 1, 1]
SAVING = 'output_directory: "out/new" output_name_prefix: "det_" label_map_file: "map" name_size_file: "sizes"'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sizes").write_bytes(b"\xef\xbb\xbf007 100 200\r\n\r\n two words 2 2 \r\nc 50 10\r\n")
    Path("map").write_text('item { name: "none" label: 0 } item { name: "cat" label: 1 } item { name: "18" label: 2 }')


def verdicts(found, boxes, rules=""):
    settings = f"detection_evaluate_param {{ num_classes: 3 {rules} }}"
    return one_layer("DetectionEvaluate", settings, found=[[found]], label=[[boxes]]).forward()["y"][0, 0].tolist()


def test_each_box_is_found_once_by_its_own_class(mode):
    found = [[0, 1, 0.25, *LEFT], [0, 1, 0.5, *LEFT], [0, 2, 1, *LEFT], [1, 1, 1, *LEFT], [0, 2, 0.5, *RIGHT]]
    boxes = [[0, 1, 0, *LEFT, 0], [0, 2, 0, *RIGHT, 1]]
    want = [[-1, 1, 1, -1, -1], [-1, 2, 1, -1, -1], [0, 1, 0.5, 1, 0], [0, 1, 0.25, 0, 1], [0, 2, 1, 0, 1]]
    want += [[0, 2, 0.5, 1, 0], [1, 1, 1, 0, 1]]
    assert verdicts(found, boxes) == want
    want[1][2] = want[5][3] = 0
    assert verdicts(found, boxes, "evaluate_difficult_gt: false") == want


@pytest.mark.parametrize(
    ("found", "boxes", "complaint"),
    [
        ([0, 3, 1, *LEFT], [-1] * 8, "a detection has class 3"),
        ([0.5, 1, 1, *LEFT], [-1] * 8, "a detection has image 0.5"),
        ([0, 1, 1, *LEFT], [0, 3, 0, *LEFT, 0], "a box has class 3"),
    ],
)
def test_rows_that_do_not_fit_are_refused(found, boxes, complaint):
    with pytest.raises(caffelite.DataError, match=complaint):
        verdicts([found], [boxes])


def test_a_bad_list_of_sizes_is_refused():
    Path("sizes").write_text("a 1 1\nb 4\n")
    with pytest.raises(caffelite.DataError, match="sizes: line 2: 'b 4' needs a name, then a height and a width"):
        verdicts([[0, 1, 1, *LEFT]], [[-1] * 8], 'name_size_file: "sizes"')


def detector_text(saving, batch=1):
    saving = f"save_output_param {{ {saving} }}" * bool(saving)
    settings = f"detection_output_param {{ num_classes: 3 confidence_threshold: 0.1 {saving} }}"
    feed = inputs(loc=(batch, 8), conf=(batch, 6), priors=(1, 2, 8))
    return feed + layer("found", "DetectionOutput", "loc conf priors", "found", settings)


def detector(saving, *more, batch=1):
    """It finds a 1 on the left and a 2 on the right."""
    net = build(detector_text(saving, batch), *more, phase=caffelite.TEST)
    net.blobs["priors"].data[0] = [LEFT + RIGHT, [0.1] * 8]
    net.blobs["conf"].data[...] = [0, 0.75, 0, 0, 0, 0.5]
    return net


def test_an_image_with_neither_boxes_nor_detections_still_uses_up_its_size():
    """Only in the picture of 2 x 2 pixels does the detection overlap the box enough."""
    labels = inputs(label=(1, 1, 1, 8)).replace('"input"', '"labels"')
    rules = 'detection_evaluate_param { num_classes: 3 name_size_file: "sizes" }'
    net, hits = detector("", labels, layer("y", "DetectionEvaluate", "found label", "y", rules), batch=2), []
    net.blobs["conf"].data[1], net.blobs["label"].data[...] = 0, [0, 1, 0, 0, 0, 0.02, 0.5, 0]
    for _ in range(4):
        hits.append(net.forward()["y"][0, 0, 2, 3])
    assert hits == [0, 0, 1, 0]


def written():
    return {path.name: path.read_text() for path in Path("out/new").iterdir()}


def test_voc_files_are_written_after_each_round_and_others_are_left_alone():
    net = detector(f'{SAVING} output_format: "VOC"', batch=2)
    net.forward()
    assert not Path("out").exists()
    net.forward()
    cats = "007 0.75 0 0 50 50\ntwo words 0.75 0 0 0 1\nc 0.75 0 0 2 25\n"
    assert written()["det_cat.txt"] == cats and written()["det_18.txt"].startswith("007 0.5 100 50 200 100\n")
    Path("out/new/mine").write_text("kept")
    net.blobs["conf"].data[:, 5] = 0
    net.forward()
    assert written() == {"det_cat.txt": cats, "det_18.txt": "007 0.5 100 50 200 100\n", "mine": "kept"}


def test_coco_and_ilsvrc_files():
    detector(f'{SAVING} output_format: "COCO" num_test_image: 1').forward()
    detector(f'{SAVING} output_format: "ILSVRC" num_test_image: 1').forward()
    assert json.loads(written()["det_.json"]) == [
        {"image_id": 7, "category_id": "cat", "bbox": [0, 0, 50, 50], "score": 0.75},
        {"image_id": 7, "category_id": 18, "bbox": [100, 50, 100, 50], "score": 0.5},
    ]
    assert written()["det_.txt"] == "007 1 0.75 0 0 50 50\n007 2 0.5 100 50 200 100\n"


@pytest.mark.parametrize(
    ("resize", "box"),
    [
        ("FIT_LARGE_SIZE_AND_PAD", [0, 0, 50, 50]),
        ("FIT_SMALL_SIZE", [0, 0, 50, 50]),
        ("FIT_SMALL_SIZE height_scale: 300 width_scale: 40", [0, 0, 10, 100]),
    ],
)
def test_saved_boxes_undo_the_resizing(resize, box):
    resize = f"resize_param {{ height: 8 width: 8 resize_mode: {resize} }}"
    detector(f'{SAVING} output_format: "COCO" num_test_image: 1 {resize}').forward()
    assert_close(json.loads(written()["det_.json"])[0]["bbox"], box)


@pytest.mark.parametrize(
    ("old", "new", "notice"),
    [
        ('"sizes"', '"absent"', "is ignored: absent: cannot be read"),
        ('"VOC"', '"voc"', "is ignored: output_format is 'voc'"),
        ('"det_"', '"../det_"', "is ignored: '../det_' cannot be part of a file's name"),
        ("image: 1", "image: 4", "is ignored: num_test_image is 4; sizes lists 3"),
        ("out/new", "map/new", "the detections were not saved"),
    ],
)
def test_a_detector_that_cannot_save_says_why_and_runs(old, new, notice, caplog):
    found = detector(f'{SAVING} output_format: "VOC" num_test_image: 1'.replace(old, new)).forward()["found"]
    assert found.shape == (1, 1, 2, 7) and notice in caplog.text and not Path("out").exists()


def test_dnn_writes_no_files_as_opencv_does_not():
    net = dnn.readNetFromCaffe(detector_text(f'{SAVING} output_format: "VOC" num_test_image: 1').encode())
    for name, size in ("loc", (1, 8)), ("conf", (1, 6)), ("priors", (1, 2, 8)):
        net.setInput(np.ones(size, np.float32), name)
    assert net.forward().shape[-1] == 7 and not Path("out").exists()
