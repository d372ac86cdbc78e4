"""AnnotatedData: its labels, and the properties of its random augmentation."""

import colorsys
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import caffelite
from caffelite.data.detection import compiled
from caffelite.data.resize import resize
from caffelite.errors import DataError, ModelError
from caffelite.process import ranks
from caffelite.proto import caffe_pb2

from .scenes import DISTORTION, MODES, SAMPLERS, annotated, record, resizing, samples, write_scenes
from .sets import datum, pictures, reader, write_database, write_records

QUICK = settings(max_examples=60, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
EXPANSION = "expand_param { prob: 0.5 max_expand_ratio: 3 }"
EVERYTHING = f"{resizing(20, 24)} {DISTORTION} {EXPANSION} mirror: true crop_h: 16 crop_w: 18 mean_value: 9 scale: 0.5"
UNCHANGED = 0.0, 1.0, 1.0, 0.0, 1.0
sizes = st.tuples(st.integers(1, 40), st.integers(1, 40))


def one_picture(image, *boxes):
    shutil.rmtree("db", ignore_errors=True)
    write_records([record(image, boxes)])


def rendered(part, size, mode, window=None, filling=0, colour=UNCHANGED):
    out, window = np.empty((len(part), *size), np.uint8), window or (0, 0, *part.shape[:0:-1])
    compiled.render(part, window, np.full(len(part), filling, np.float32), colour, getattr(compiled, mode), out)
    return out


def assert_same(got, want):
    for mine, theirs in zip(got, want, strict=True):
        assert_array_equal(mine[0], theirs[0])
        assert_array_equal(mine[1], theirs[1])


def test_the_label_has_a_row_for_each_box_or_one_of_minus_ones(mode):
    images = pictures(4, height=8, width=10)
    boxes = [(2, 1, 2, 5, 8)], [(1, 0, 0, 10, 4), (3, 5, 4, 10, 8)], [], []
    write_records([record(image, own, encoded=at % 2) for at, (image, own) in enumerate(zip(images, boxes))])
    net = annotated(2, "mean_value: 3 scale: 2")
    tops = net.forward()
    assert_array_equal(tops["x"], (images[:2] - 3.0) * 2)
    rows = [[0, 2, 0, 0.1, 0.25, 0.5, 1, 0], [1, 1, 0, 0, 0, 1, 0.5, 0], [1, 3, 0, 0.5, 0.5, 1, 1, 0]]
    assert_allclose(tops["label"], [[rows]], rtol=1e-6)
    assert_array_equal(net.forward()["label"], np.full((1, 1, 1, 8), -1))


def test_records_without_a_type_give_their_labels():
    stored = [caffe_pb2.Datum.FromString(datum(image, 7 + at)) for at, image in enumerate(pictures(2))]
    write_records([caffe_pb2.AnnotatedDatum(datum=each).SerializeToString() for each in stored])
    assert_array_equal(annotated(2).forward()["label"], [[[[7]]], [[[8]]]])
    assert annotated(2, own="anno_type: BBOX").forward()["label"].shape == (1, 1, 1, 8)


@pytest.mark.parametrize(
    "transform",
    [
        resizing(64, 80),
        resizing(90, 90) + " crop_h: 60 crop_w: 70",
        resizing(70, 60, more="resize_mode: FIT_LARGE_SIZE_AND_PAD"),
        resizing(70, 60, more="resize_mode: FIT_SMALL_SIZE") + " crop_size: 60",
    ],
)
def test_boxes_follow_their_pixels(transform, mode):
    write_scenes()
    seen = 0
    for picture, rows in samples(annotated(20, f"{transform} {EXPANSION} mirror: true", SAMPLERS), 5):
        boxes = {int(row[0]): row[2:6] * (picture.shape[:0:-1] * 2) for row in rows}
        for label, plane in enumerate(picture, 1):
            ys, xs = np.nonzero(plane > 127)
            if len(ys) and min(np.ptp(xs), np.ptp(ys)) > 3:
                assert_allclose(boxes[label], [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1], atol=1.6)
                seen += 1
            elif label in boxes:
                assert min(boxes[label][2:] - boxes[label][:2]) < 6
    assert seen > 200


def crops(own, transform="", box=(1, 20, 10, 60, 50), count=150):
    """Each crop's corners in a picture 100 wide and 80 high, whose pixels hold their own places, and its rows."""
    one_picture(np.stack([*np.mgrid[:80, :100], np.zeros((80, 100))]).astype(np.uint8), box)
    found = samples(annotated(1, transform, own), count)
    return [(np.array([x[1].min(), x[0].min(), x[1].max() + 1, x[0].max() + 1]), rows) for x, rows in found]


def area(box):
    return np.prod(np.maximum(np.subtract(box[2:], box[:2]), 0))


def shared(first, second):
    return area([*np.maximum(first[:2], second[:2]), *np.minimum(first[2:], second[2:])])


@pytest.mark.parametrize("measure", ["jaccard_overlap", "sample_coverage", "object_coverage"])
def test_crops_meet_their_constraints(measure):
    shapes = "sampler { min_scale: 0.3 max_scale: 0.8 min_aspect_ratio: 0.5 max_aspect_ratio: 2 }"
    limits = f"sample_constraint {{ min_{measure}: 0.3 max_{measure}: 0.5 }}"
    found, box = [crop for crop, _ in crops(f"batch_sampler {{ {shapes} {limits} max_trials: 500 }}")], (20, 10, 60, 50)
    for crop in found:
        both = shared(crop, box)
        whole = {"j": area(crop) + area(box) - both, "s": area(crop), "o": area(box)}[measure[0]]
        assert 0.3 - 1e-6 <= both / whole <= 0.5 + 1e-6
        across, down = (crop[2:] - crop[:2]) / (100, 80)
        assert 0.29 < (across * down) ** 0.5 < 0.81 and 0.47 < across / down < 2.1
    assert len({tuple(crop) for crop in found}) > 140


def test_each_crop_that_is_kept_has_the_same_chance():
    def sampler(scale, more):
        return f"batch_sampler {{ sampler {{ min_scale: {scale} max_scale: {scale} }} {more} }}"

    never = sampler(0.1, "sample_constraint { min_jaccard_overlap: 0.9 }"), sampler(0.2, "use_original_image: false")
    own = " ".join([sampler(0.5, "max_sample: 3"), *never, sampler(0.8, "max_trials: 1")])
    widths = [crop[2] - crop[0] for crop, _ in crops(own, count=400)]
    assert set(widths) == {50, 80} and 270 < widths.count(50) < 330
    assert all(area(crop) == 8000 for crop, _ in crops(" ".join(never), count=3))


@pytest.mark.parametrize("rule", ["", "emit_type: CENTER", "emit_type: MIN_OVERLAP emit_overlap: 0.333"])
def test_the_emit_constraint_decides_which_boxes_stay(rule):
    own, stays = "batch_sampler { sampler { min_scale: 0.3 max_scale: 0.6 } }", []
    for crop, rows in crops(own, rule and f"emit_constraint {{ {rule} }}"):
        share, centred = shared(crop, (20, 10, 60, 50)) / 1600, crop[0] <= 40 <= crop[2] and crop[1] <= 30 <= crop[3]
        assert len(rows) == (centred if "CENTER" in rule else share > (0.333 if rule else 0))
        stays.append(len(rows))
    assert set(stays) == {0, 1}


def test_expansion_puts_the_distorted_picture_on_the_undistorted_mean():
    one_picture(np.full((3, 10, 20), 200, np.uint8), (1, 0, 0, 20, 10))
    net = annotated(1, f"expand_param {{ max_expand_ratio: 3 }} mean_value: [10, 20, 30] {DISTORTION}")
    found = samples(net, 60)
    for picture, [row] in found:
        left, top, right, bottom = np.rint(row[2:6] * (picture.shape[:0:-1] * 2)).astype(int)
        assert (right - left, bottom - top) == (20, 10) and picture[:, top:bottom, left:right].all()
        picture[:, top:bottom, left:right] = 0
        assert not picture.any()
    widths = [picture.shape[2] for picture, _ in found]
    assert 20 <= min(widths) < 25 and 55 < max(widths) <= 60


@QUICK
@given(sizes, sizes, st.sampled_from(MODES), st.tuples(*[st.integers(0, 9)] * 4), st.sampled_from([1, 3, 4]))
def test_a_canvas_that_is_never_built_resizes_as_one_that_is(old, new, interpolation, margins, channels):
    [image] = pictures(1, channels, *old)
    canvas = np.pad(image, ((0, 0), margins[:2], margins[2:]), constant_values=77)
    window = margins[2], margins[0], *canvas.shape[:0:-1]
    assert_array_equal(rendered(image, new, interpolation, window, 77), rendered(canvas, new, interpolation))
    assert (rendered(image[:, :0], new, interpolation, window, 77) == 77).all()


@QUICK
@given(sizes, sizes)
def test_linear_and_nearest_are_exact(old, new):
    [image] = pictures(1, 3, *old)
    assert_array_equal(rendered(image, new, "LINEAR"), resize(image, *new))
    rows, columns = ((np.arange(to) * (1 / (to / size))).astype(int) for size, to in zip(old, new))
    assert_array_equal(rendered(image, new, "NEAREST"), image[:, rows][:, :, columns])


@QUICK
@given(sizes, sizes, st.sampled_from(MODES))
def test_resizing_is_within_a_level_of_opencvs(old, new, interpolation):
    cv2, [image] = pytest.importorskip("cv2"), pictures(1, 3, *old)
    want = cv2.resize(image.transpose(1, 2, 0), new[::-1], interpolation=getattr(cv2, f"INTER_{interpolation}"))
    assert_allclose(rendered(image, new, interpolation).astype(int), want.transpose(2, 0, 1), atol=1)


@QUICK
@given(st.floats(-40, 40), st.floats(0, 2), st.floats(0, 2), st.floats(-3, 3), st.booleans())
def test_distortion_follows_its_formulas(brightness, contrast, saturation, turn, early):
    [image], contrasts = pictures(1), (contrast, 1.0) if early else (1.0, contrast)

    def step(values, factor, shift=0):
        return np.rint(np.clip(values.astype(np.float32) * np.float32(factor) + np.float32(shift), 0, 255))

    def recoloured(bgr):
        h, s, v = colorsys.rgb_to_hsv(*bgr[::-1].astype(float))
        return np.rint(colorsys.hsv_to_rgb(max(h + turn / 6, 0) % 1, min(s * saturation, 1), v)[::-1])

    want = step(np.apply_along_axis(recoloured, 0, step(step(image, 1, brightness), contrasts[0])), contrasts[1])
    got = rendered(image, image.shape[1:], "NEAREST", colour=(brightness, contrasts[0], saturation, turn, contrasts[1]))
    assert_allclose(got, want, atol=2)
    assert np.mean(got != want) < 0.25


def test_distortions_have_their_chances_and_ranges():
    one_picture(np.array([50, 100, 150], np.uint8).reshape(3, 1, 1))

    def colours(fields):
        return annotated(400, f"distort_param {{ {fields} }}").forward()["x"][..., 0, 0].copy()

    shifts = colours("brightness_prob: 0.25 brightness_delta: 30")[:, 1] - 100
    assert 70 < np.count_nonzero(shifts) < 130 and -30 <= shifts.min() < -25 and 25 < shifts.max() <= 30
    scaled = colours("contrast_prob: 1 contrast_lower: 0.5 contrast_upper: 1.2")[:, 1]
    assert 50 <= scaled.min() < 53 and 117 < scaled.max() <= 120
    turned = colours("hue_prob: 1 hue_delta: 6")  # 12 degrees, a fifth of the way from the least channel to the most
    assert (turned[:, ::2] == (50, 150)).all() and (turned[:, 1].min(), turned[:, 1].max()) == (80, 120)
    assert (colours("saturation_prob: 1") == 150).all()
    assert len(np.unique(colours("random_order_prob: 1"), axis=0)) == 6


@pytest.mark.parametrize(
    ("padding", "want"),
    [
        ("pad_value: 9", [9, 1, 2, 3, 9, 9]),
        ("pad_mode: MIRRORED", [2, 1, 2, 3, 2, 1]),
        ("pad_mode: REPEAT_NEAREST", [1, 1, 2, 3, 3, 3]),
    ],
)
def test_padding(padding, want):
    one_picture(np.array([[[1, 2, 3]]], np.uint8), (1, 0, 0, 3, 1))
    [(picture, [row])] = samples(annotated(1, resizing(1, 6, more=f"resize_mode: FIT_LARGE_SIZE_AND_PAD {padding}")))
    assert picture.ravel().tolist() == want and row[2:6].tolist() == [0.25, 0, 0.75, 1]


def test_height_scale_and_width_scale_are_the_units_of_the_corners():
    one_picture(pictures(1, 3, 10, 20)[0], (1, 0, 0, 20, 5))
    more = "resize_mode: FIT_SMALL_SIZE height_scale: 10 width_scale: 8"
    [(picture, [row])] = samples(annotated(1, resizing(20, 20, more=more)))
    assert picture.shape == (3, 20, 40) and row[2:6].tolist() == [0, 0, 5, 1]


@pytest.mark.parametrize(
    "name", ["decolorize", "gauss_blur", "hist_eq", "erode", "posterize", "inverse", "jpeg", "hsv"]
)
def test_noise_is_close_to_opencvs(name):
    cv2, [image] = pytest.importorskip("cv2"), pictures(1, 3, 16, 16) // 4 + 100
    one_picture(image)
    bgr = np.ascontiguousarray(image.transpose(1, 2, 0))
    equalised = cv2.cvtColor(bgr, cv2.COLOR_BGR2YCrCb)
    equalised[..., 0] = cv2.equalizeHist(equalised[..., 0])
    want = {
        "decolorize": cv2.cvtColor(bgr, cv2.COLOR_BGR2GRAY)[..., None].repeat(3, 2),
        "gauss_blur": cv2.GaussianBlur(bgr, (7, 7), 1.5),
        "hist_eq": cv2.cvtColor(equalised, cv2.COLOR_YCrCb2BGR),
        "erode": cv2.erode(bgr, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (3, 3))),
        "posterize": bgr & 0xC0 | 32,
        "inverse": 255 - bgr,
        "jpeg": cv2.imdecode(cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, 30])[1], cv2.IMREAD_COLOR),
        "hsv": cv2.cvtColor(bgr, cv2.COLOR_BGR2HSV),
    }[name]
    field = {"jpeg": "jpeg: 30", "hsv": "convert_to_hsv: true"}.get(name, f"{name}: true")
    [(picture, _)] = samples(annotated(1, f"noise_param {{ {field} }}"))
    assert np.mean(abs(picture - want.transpose(2, 0, 1)) > 2) < 0.01


def test_salt_and_pepper():
    one_picture(np.zeros((3, 20, 20), np.uint8))
    noise = "noise_param { saltpepper: true saltpepper_param { fraction: 0.1 value: [1, 2, 3] } }"
    first, second = annotated(2, noise).forward()["x"]
    assert 34 <= first[0].sum() <= 40 and (first[2] == 3 * first[0]).all() and (first != second).any()


def test_resuming_is_bit_for_bit(mode):
    write_scenes()
    net, other = (annotated(4, EVERYTHING, SAMPLERS, seed) for seed in (0, 1))
    earlier = samples(net, 3)
    other.layers[0].resume(net.layers[0].progress())
    assert_same(samples(other, 4), samples(net, 4))
    assert not np.array_equal(earlier[0][0], earlier[5][0])  # the same record, an epoch later


def test_more_cores_give_the_same_batches(mode, monkeypatch):
    write_scenes()
    batches = []
    for cores, lanes in (1, 1), (64, 2):
        monkeypatch.setattr("caffelite.layers.data.prefetching.usable_cores", lambda cores=cores: cores)
        net = annotated(4, EVERYTHING, SAMPLERS)
        batches.append(samples(net, 7))
        assert len(net.layers[0]._prefetcher._threads) == lanes
    assert_same(*batches)


def test_two_ranks_see_what_one_sees_at_twice_the_batch():
    write_scenes()
    whole = samples(annotated(6, EVERYTHING, SAMPLERS), 2)
    ranks.set_solver_count(2)
    for rank in 0, 1:
        ranks.set_solver_rank(rank)
        assert_same(samples(annotated(3, EVERYTHING, SAMPLERS), 2), whole[3 * rank :][:3] + whole[6 + 3 * rank :][:3])


def test_the_gpu_gives_what_the_cpu_gives(gpu):
    write_scenes()
    got = samples(annotated(4, EVERYTHING, SAMPLERS), 12)
    caffelite.set_mode_cpu()
    assert_same(got, samples(annotated(4, EVERYTHING, SAMPLERS), 12))


@pytest.mark.parametrize(
    ("transform", "own", "message"),
    [
        ("resize_param { height: 5 }", "", "height and width are 5 and 0"),
        ("resize_param { }", "", "needs a height and a width"),
        (resizing(5, 5, more="resize_mode: FIT_SMALL_SIZE"), "", "batch_size must be 1, not 2"),
        (resizing(5, 9, more="resize_mode: FIT_LARGE_SIZE_AND_PAD pad_value: [1, 2]"), "", "2 of pad_value"),
        ("crop_h: 4", "", "crop_h and crop_w are 4 and 0"),
        ("crop_h: 4 crop_w: 99", "", "record '00000000'.* too small for crop_h 4 and crop_w 99"),
        ("expand_param { max_expand_ratio: 0.5 }", "", "max_expand_ratio is 0.5"),
        ("expand_param { prob: nan }", "", "prob is nan"),
        ("distort_param { contrast_prob: 1 contrast_lower: 2 contrast_upper: 1 }", "", "contrast_lower is 2"),
        ("noise_param { clahe: true }", "", "clahe is not supported"),
        ("", "batch_sampler { sampler { max_scale: 2 } }", "max_scale is 2"),
        ("", "batch_sampler { max_trials: 4000000000 }", "max_trials is 4e"),
        ("", 'label_map_file: "map.txt"', "record '00000000': has a box of class 2, which map.txt lacks"),
    ],
)
def test_bad_settings(transform, own, message):
    write_scenes(1)
    Path("map.txt").write_text("item { name: 'a' label: 1 } item { name: 'c' label: 3 }")
    with pytest.raises((ModelError, DataError), match=f"'feed'.*{message}"):
        annotated(2, transform, own)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (datum(pictures(1)[0], 1), "is not an AnnotatedDatum"),
        (b"\xff" * 9, "is damaged"),
        (record(pictures(1)[0], [(1, 0, 0, np.nan, 3)]), "a box with the corners .*nan"),
        (record(pictures(1)[0].astype(np.float32), [], encoded=False), "float_data"),
    ],
    ids=range(4),
)
def test_a_bad_record_is_named(bad, message):
    write_records([record(pictures(1)[0], []), bad])
    with pytest.raises(DataError, match=f"db: record '00000001': .*{message}"):
        annotated(2, resizing(4, 4)).forward()


def test_other_layers_do_not_ignore_ssds_settings():
    write_database(pictures(1))
    with pytest.raises(ModelError, match="resize_param, which only AnnotatedData reads"):
        reader("Data", 1, transform=resizing(4, 4))


def test_a_batch_with_any_number_of_boxes_costs_one_upload(dry_gpu):
    write_scenes()
    net, heights = annotated(4, EVERYTHING, SAMPLERS), set()
    for _ in range(12):
        net.forward_pass()
        heights.add(net.blobs["label"].shape[2])
    assert len(heights) > 2 and dry_gpu.counts["uploads ahead"] == 12 and not dry_gpu.counts["downloads"]
