import math

import numpy as np
import pytest
from google.protobuf import text_format
from hypothesis import given
from hypothesis import strategies as st

import caffelite
from caffelite.proto import caffe_pb2

from ...nets import assert_close, noise
from .naive_boxes import around, survivors
from .running import one_layer, output, zeros

MAPS = zeros(x=(2, 1, 2, 3), image=(2, 3, 40, 90))


def expected_priors(sizes, steps=(30, 20), image=(90, 40), offset=0.5):
    cells = [((column + offset) * steps[0], (row + offset) * steps[1]) for row in range(2) for column in range(3)]
    return (np.array([around(*centre, *size) for centre in cells for size in sizes]) / (image * 2)).ravel()


def test_priors_come_in_ssds_order_with_whole_sizes(mode):
    settings = "min_size: [10.9, 20] max_size: [40.5, 45] aspect_ratio: [4, 1, 0.25] variance: [0.1, 0.1, 0.2, 0.3]"
    y = output("PriorBox", f"prior_box_param {{ {settings} }}", **MAPS)
    sizes = [(10, 10), (20, 20), (20, 5), (5, 20), (20, 20), (30, 30), (40, 10), (10, 40)]
    assert_close(y, [[expected_priors(sizes), [0.1, 0.1, 0.2, 0.3] * 48]])


@pytest.mark.parametrize(
    ("settings", "geometry"),
    [
        ("step: 8 offset: 0", {"steps": (8, 8), "offset": 0}),
        ("step_h: 7 step_w: 9 img_size: 50", {"steps": (9, 7), "image": (50, 50)}),
        ("img_h: 30 img_w: 60", {"steps": (20, 15), "image": (60, 30)}),
    ],
)
def test_prior_geometry_and_clipping(mode, settings, geometry):
    y = output(
        "PriorBox", f"prior_box_param {{ min_size: 16 aspect_ratio: 4 flip: false clip: true {settings} }}", **MAPS
    )
    assert_close(y, [[expected_priors([(16, 16), (32, 8)], **geometry).clip(0, 1), [0.1] * 48]])


def test_priors_follow_the_image_and_survive_edits(mode):
    net = one_layer("PriorBox", "prior_box_param { min_size: 16 }", **MAPS)
    net.forward()["y"][...] = 0
    assert_close(net.forward()["y"][0, 0], expected_priors([(16, 16)]))
    net.blobs["image"].reshape(1, 3, 20, 30)
    assert_close(net.forward()["y"][0, 0], expected_priors([(16, 16)], (10, 10), (30, 20)))


def decode(code_type, prior, offsets):
    width, height = prior[2] - prior[0], prior[3] - prior[1]
    if code_type == "CORNER":
        return [corner + offset for corner, offset in zip(prior, offsets)]
    if code_type == "CORNER_SIZE":
        return [corner + offset * side for corner, offset, side in zip(prior, offsets, [width, height] * 2)]
    x, y = prior[0] + (0.5 + offsets[0]) * width, prior[1] + (0.5 + offsets[1]) * height
    return around(x, y, width * math.exp(offsets[2]), height * math.exp(offsets[3]))


@given(
    code_type=st.sampled_from(["CORNER", "CENTER_SIZE", "CORNER_SIZE"]),
    switches=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    background=st.sampled_from([0, 2, -1]),
    nms=st.sampled_from([(0.3, 1), (0.8, 0.95), (0, 1)]),
    limits=st.tuples(st.sampled_from([-1, 7, 140]), st.sampled_from([-1, 1, 12, 60])),
    least=st.sampled_from([None, 0.5]),
    seed=st.integers(0, 99),
)
def test_detections_against_loops(mode, code_type, switches, background, nms, limits, least, seed):
    (shared, encoded, clip), count, random = switches, 150, np.random.default_rng(seed)
    starts, sizes = random.uniform(0, 0.5, (count, 2)), random.uniform(0.3, 0.6, (count, 2))
    priors = np.float32([np.hstack([starts, starts + sizes]), random.uniform(0.5, 1, (count, 4))])
    offsets = np.float32(random.normal(0, 0.1, (2, count, 1 if shared else 3, 4)))
    scores = random.integers(64, size=(2, count, 3)) / 64  # with ties

    want = []
    for image in range(2):
        rows = []
        for label in sorted({0, 1, 2} - {background}):
            ranked = sorted(range(count), key=(-scores[image, :, label]).__getitem__)
            candidates = []
            for at in [at for at in ranked if least is None or scores[image, at, label] > least]:
                moves = offsets[image, at, 0 if shared else label] * (1 if encoded else priors[1, at])
                box = decode(code_type, priors[0, at].tolist(), moves.tolist())
                box = [min(max(corner, 0), 1) for corner in box] if clip else box
                candidates.append([image, label, scores[image, at, label], *box])
            rows += survivors(candidates if limits[0] < 0 else candidates[: limits[0]], *nms)
        best = sorted(rows, key=lambda row: -row[2])[: len(rows) if limits[1] < 0 else limits[1]]
        want += sorted(best, key=lambda row: row[1])

    settings = f"""num_classes: 3 code_type: {code_type} share_location: {shared} background_label_id: {background}
        variance_encoded_in_target: {encoded} clip: {clip} keep_top_k: {limits[1]}
        nms_param {{ nms_threshold: {nms[0]} eta: {nms[1]} top_k: {limits[0]} }}
        {"" if least is None else f"confidence_threshold: {least}"}"""
    arrays = {"x": offsets.reshape(2, -1), "scores": scores.reshape(2, -1), "priors": priors.reshape(1, 2, -1)}
    assert_close(output("DetectionOutput", f"detection_output_param {{ {settings} }}", **arrays), [[want]])


def detector(settings="", **changes):
    arrays = {"x": np.zeros((2, 4)), "scores": [[0.9, 0.1], [0.3, 0.7]], "priors": [[[0, 0, 1, 1], [0.1] * 4]]}
    return one_layer("DetectionOutput", f"detection_output_param {{ num_classes: 2 {settings} }}", **arrays | changes)


def test_only_a_batch_with_no_detections_gets_rows_of_minus_one(mode):
    net = detector("confidence_threshold: 0.5")
    assert net.blobs["y"].shape == (1, 1, 1, 7)
    assert_close(net.forward()["y"], [[[[1, 1, 0.7, 0, 0, 1, 1]]]])
    net.blobs["scores"].data[...] = 0.5
    nothing = [[[[0] + [-1] * 6, [1] + [-1] * 6]]]
    assert net.forward()["y"].tolist() == detector("keep_top_k: 0").forward()["y"].tolist() == nothing
    assert detector(x=np.zeros((0, 4)), scores=np.zeros((0, 2))).forward()["y"].shape == (1, 1, 0, 7)


@pytest.mark.parametrize(("name", "role"), [("x", "offsets"), ("scores", "scores"), ("priors", "priors")])
def test_a_nan_is_not_taken_for_an_empty_image(mode, name, role):
    net = detector()
    net.blobs[name].data.flat[1] = np.nan
    with pytest.raises(caffelite.DataError, match=rf"'op'.*the {role} hold nan at \[0, .*1\]"):
        net.forward()


def test_drawing_and_saving_without_its_files_are_ignored_with_one_notice_each(tmp_path, caplog):
    settings = f'visualize: true save_output_param {{ output_directory: "{(tmp_path / "out").as_posix()}" }}'
    net = detector(settings, image=noise(2, 3, 4, 4))
    assert net.forward()["y"].shape == net.forward()["y"].shape == (1, 1, 2, 7)
    assert caplog.text.count("save_output_param is ignored") == caplog.text.count("visualize is ignored") == 1
    assert not list(tmp_path.iterdir())


def test_label_maps_parse():
    labels = text_format.Parse('item { name: "n01" label: 3 display_name: "cat" }', caffe_pb2.LabelMap())
    assert [(item.name, item.label, item.display_name) for item in labels.item] == [("n01", 3, "cat")]
