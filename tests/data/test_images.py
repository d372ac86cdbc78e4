import io
import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from PIL import Image

import caffelite
from caffelite import DataError
from caffelite.data.images import decode_image
from caffelite.data.jpeg import Canvas, plain_header
from caffelite.data.lists import read_image_list
from caffelite.data.resize import resize

from ..nets import build
from .sets import datum, feed, pictures, png, reader, take, write_list, write_mean, write_records, write_windows

RGBA = Image.fromarray(pictures(1, 9, 13, 4)[0])
RGB = RGBA.convert("RGB")


def saved(image, format, **options):
    content = io.BytesIO()
    image.save(content, format, **options)
    return content.getvalue()


def turned(orientation, format="JPEG"):
    tags = Image.Exif()
    tags[0x112] = orientation
    return saved(RGB, format, exif=tags, lossless=True)


FILES = {
    **{f"{mode} png": saved(RGBA.convert(mode), "PNG") for mode in ("1", "L", "LA", "RGB", "RGBA")},
    "palette png": saved(RGB.quantize(20), "PNG"),
    "palette png with alpha": saved(RGBA.quantize(20), "PNG"),
    "16-bit png": saved(Image.fromarray(pictures(1, 1, 9, 26)[0, 0].view(np.uint16)), "PNG"),
    "jpeg": saved(RGB, "JPEG"),
    "progressive jpeg": saved(RGB, "JPEG", progressive=True, subsampling=0),
    "grey jpeg": saved(RGB.convert("L"), "JPEG"),
    "cmyk jpeg": saved(Image.frombytes("CMYK", RGBA.size, RGBA.tobytes()), "JPEG"),
    "bmp": saved(RGB, "BMP"),
    "tiff with alpha": saved(RGBA, "TIFF"),
    **{f"jpeg turned {orientation}": turned(orientation) for orientation in range(1, 9)},
    **{f"png turned {orientation}": turned(orientation, "PNG") for orientation in range(1, 9)},
    "ppm": saved(RGB, "PPM"),
    "pbm": saved(RGB.convert("1"), "PPM"),
    "pgm as text": b"P2 3 2 20\n0 1 2 # a row\n20 7 99\n",
}


@pytest.mark.parametrize("name", FILES)
def test_images_load_as_in_opencv(name):
    cv2 = pytest.importorskip("cv2")
    for colours, flag in {"colour": 1, "grey": 0, "as stored": -1}.items():
        want = np.atleast_3d(cv2.imdecode(np.frombuffer(FILES[name], np.uint8), flag)).transpose(2, 0, 1)
        want = want >> 8 if want.dtype == np.uint16 else want
        np.testing.assert_allclose(decode_image(FILES[name], colours).astype(int), want, atol="jpeg" in name)


def test_a_webp_is_turned_upright_too():
    assert_array_equal(decode_image(turned(6, "WEBP"), "colour"), decode_image(turned(6, "PNG"), "colour"))


@given(st.sampled_from([2, 3, 5, 6]), st.sampled_from([255, 256, 65535]) | st.integers(1, 300) | st.integers(1, 65535))
def test_pgm_and_ppm_of_any_maximum_load_as_in_opencv(kind, maximum):
    cv2 = pytest.importorskip("cv2")
    samples = np.random.default_rng(maximum).integers(0, maximum + 1, 4 * 5 * (3 if kind in (3, 6) else 1))
    body = samples.astype(">u2" if maximum > 255 else "u1").tobytes() if kind > 4 else b"%d\r\n" * len(samples)
    content = b"P%d\n# by hand 9\n5 4\n%d\n" % (kind, maximum) + (body if kind > 4 else body % tuple(samples))
    for colours, flag in {"colour": 1, "grey": 0, "as stored": cv2.IMREAD_ANYCOLOR}.items():
        want = np.atleast_3d(cv2.imdecode(np.frombuffer(content, np.uint8), flag)).transpose(2, 0, 1)
        assert_array_equal(decode_image(content, colours), want)
    with pytest.raises(DataError, match="truncated"):
        decode_image(content[:-9], "colour")


def test_a_label_map_keeps_its_numbers():
    assert decode_image(b"P5 3 1 20\n\x00\x07\x14", "grey").tolist() == [[[0, 7, 20]]]


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"keep_rgb": True}], ids=str)
def test_the_shortcut_for_jpegs_agrees_with_pillow(options):
    for seed, height in enumerate([17, 40]):
        content = saved(Image.fromarray(pictures(1, height, 23, 3, seed)[0]), "JPEG", **options)
        want = np.asarray(Image.open(io.BytesIO(content))).transpose(2, 0, 1)[::-1]
        canvas = Canvas.of_shape(want.shape)
        assert decode_image(content, "colour", canvas) is canvas.planes
        assert_array_equal(canvas.planes, want)
        with pytest.raises(DataError, match="truncated"):
            decode_image(content[:-40], "colour")
    assert plain_header(turned(6), heeds_exif=True) is None


@given(*[st.integers(1, 70)] * 4)
def test_resizing_matches_opencv(height, width, new_height, new_width):
    cv2, image = pytest.importorskip("cv2"), pictures(1, 3, height, width)[0]
    want = cv2.resize(image.transpose(1, 2, 0), (new_width, new_height)).transpose(2, 0, 1)
    np.testing.assert_allclose(resize(image, new_height, new_width).astype(int), want, atol=1)  # its builds differ


def test_shrinking_does_not_antialias():
    write_list([np.tile(np.array([0, 90, 255], np.uint8), (1, 2, 2))])
    x, _ = take(reader("ImageData", 1, "new_height: 1 new_width: 2 is_color: false"))
    assert x.tolist() == [[[[90, 90]]]]
    with pytest.raises(caffelite.ModelError, match="new_height and new_width are 4 and 0"):
        reader("ImageData", 1, "new_height: 4")


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(list(FILES)), st.integers(0, 999), st.binary(max_size=3), st.integers(0, 999))
def test_a_damaged_image_loads_or_raises_our_error(name, at, noise, cut):
    content = FILES[name]
    at %= len(content)
    try:
        image = decode_image(content[:at] + noise + content[at + cut :], "colour")
    except DataError:
        return
    assert (len(image), image.dtype) == (3, np.uint8)


def test_shuffling_shows_each_image_once_an_epoch(mode):
    images = pictures(8)
    write_list(images)
    x, labels = take(reader("ImageData", 6, 'shuffle: true root_folder: "."'), 4)
    epochs = labels.astype(int).reshape(3, 8)
    assert_array_equal(np.sort(epochs), [range(8)] * 3)
    assert len({tuple(epoch) for epoch in epochs}) == 3
    assert_array_equal(x, images[epochs.ravel()])


@given(st.integers(1 - 2**31, 2**31 - 1), st.sampled_from(["%d", "%.18e", "%.9E", "%f", "%+.12g"]))
def test_a_whole_label_may_be_in_any_notation(label, notation):
    Path("list.txt").write_text(f"cat.png {notation % label}")
    assert read_image_list("list.txt")[0].label == label


def test_a_records_label_is_refused_only_if_it_would_change():
    write_records([datum(pictures(1)[0], label) for label in (2**24, 2**30, 2**24 + 1)])
    net = reader("Data", 1)
    assert take(net, 2)[1].tolist() == [2**24, 2**30]
    with pytest.raises(DataError, match="db: record '00000002': the label 16777217"):
        net.forward()
    assert take(reader("Data", 3, precision="fp64"))[1][2] == 2**24 + 1
    assert list(build(feed("Data", 3).replace('top: "label"', "")).forward()) == ["x"]


@pytest.mark.skipif(os.name == "nt", reason="there bytes name no file")
def test_lists_as_people_save_them():
    Path("list.txt").write_bytes(b"\xef\xbb\xbfmy  cat 2.png\t3 \r\n\r\n \t\n  caf\xe9.png   -4\rdog.png 5.0")
    assert read_image_list("list.txt") == [("my  cat 2.png", 3, 1), ("caf\udce9.png", -4, 4), ("dog.png", 5, 5)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n\n", "lists nothing"),
        (b"0.png 0\n0.png,1\n", "line 2: '0.png,1' needs a name, then a space, then a label"),
        (b"\n0.png cat\n", "line 2: the label 'cat'"),
        (b"0.png 0.5\n", "line 1: the label '0.5'"),
        (b"0.png 1.25e1\n", "line 1: the label '1.25e1'"),
        (b"0.png 1.0000000000000000001\n", "line 1: the label '1.0000000000000000001'"),
        (b"0.png 1e999\n", "line 1: the label '1e999'"),
        (b"0.png 0\n0.png -16777217\n", "line 2: 0.png: the label -16777217 would become -16777216"),
        (b"0.png 4294967296\n", "line 1: the label '4294967296'"),
        ("0.png 0\n".encode("utf-16"), "line 1 is binary, UTF-16"),
    ],
)
def test_bad_lists_are_refused(content, message):
    Path("list.txt").write_bytes(content)
    with pytest.raises(DataError, match=f"list.txt: {message}"):
        reader("ImageData", 1)


def test_the_first_bad_image_of_a_batch_is_named_at_its_turn():
    write_list(pictures(12))
    Path("5.png").write_bytes(png(pictures(1)[0])[:70])
    Path("6.png").unlink()
    net = reader("ImageData", 4)
    net.forward()
    with pytest.raises(DataError, match=r"list.txt: line 6: 5.png: the image is damaged or truncated"):
        net.forward()
    assert take(net)[1].tolist() == [8, 9, 10, 11]


@pytest.mark.parametrize("kind", ["Data", "ImageData", "WindowData"])
def test_mycaffes_color_order_turns_pictures_and_mean_files_but_not_mean_values(kind, mode):
    image, mean = pictures(2, 3, 4, 4)
    write_records([datum(image, 0)])
    write_list([image])
    write_windows(image, "0 0 0 0 3 3")
    write_mean(mean)
    for settings, want in [
        ("color_order: BGR", image),
        ("color_order: RGB mean_value: [1, 2, 3]", image[::-1] - np.reshape([1.0, 2, 3], (3, 1, 1))),
        ('color_order: RGB mean_file: "mean.binaryproto"', (image - mean.astype(float))[::-1]),
    ]:
        assert_array_equal(take(reader(kind, 2, transform=f"crop_size: 4 {settings}"))[0], [want] * 2)


def test_windows_are_background_first_and_skip_middling_overlaps(mode):
    image = pictures(1, 3, 9, 9)[0]
    write_windows(image, "7 0.7 1 2 4 5", "8 0.5 0 0 3 3", "9 0.1 5 5 8 8")
    settings = "fg_threshold: 0.7 bg_threshold: 0.3 scale: 2 cache_images: true"
    x, labels = take(reader("WindowData", 4, settings, "crop_size: 4 mean_value: 10"), 2)
    assert labels.tolist() == [0, 0, 0, 7] * 2
    assert_array_equal(x, (np.array(([image[:, 5:, 5:]] * 3 + [image[:, 2:6, 1:5]]) * 2) - 10.0) * 2)


def test_context_beyond_the_image_is_zero_and_is_mirrored_too():
    write_windows(np.full((3, 20, 20), 50, np.uint8), "1 1 0 8 3 11")
    x, _ = take(reader("WindowData", 16, "fg_fraction: 1 context_pad: 2", "crop_size: 8 mean_value: 10 mirror: true"))
    assert {tuple(row) for row in x.reshape(-1, 8)} == {(0,) * 2 + (40,) * 6, (40,) * 6 + (0,) * 2}


@pytest.mark.parametrize(
    ("window", "message"),
    [
        ("1 1 0 0 7 3", r"line 7: scene.png: the window \[0, 0, 7, 3\] is not inside the image"),
        ("1 1 3 0 2 3", "line 7: .* ends before it starts"),
        ("0 1 0 0 3 3", "line 7: a foreground window's class must be above 0"),
        ("16777217 1e0 0 0 3e0 3", "line 7: the label 16777217"),
        ("1 nan 0 0 3 3", "line 7: the overlap must be a number"),
        ("1 1 0 0 3", "line 7: the file ends where y2 should follow"),
        ("1 0 0 0 3 3", "has no foreground windows"),
    ],
)
def test_bad_windows_are_refused(window, message):
    write_windows(pictures(1)[0], window)
    with pytest.raises(DataError, match=f"windows.txt: {message}"):
        reader("WindowData", 1, "fg_fraction: 1", "crop_size: 4").forward()
