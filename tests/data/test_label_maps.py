import json
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from PIL import Image
from PIL.PngImagePlugin import putchunk

import caffelite
from caffelite.process import ranks

from ..nets import assert_close, build, layer
from .sets import pictures, png, take

BLOCKS = {
    "DenseImageData": "dense_image_data_param {",
    "ImageSegData": "image_data_param { label_type: PIXEL",
    "ImageLabelmapData": "image_data_param {",
}
every_kind = pytest.mark.parametrize("kind", BLOCKS)


def write_pairs(images):
    """Each label map is its picture's blue channel."""
    for number, image in enumerate(images):
        Path(f"{number}.png").write_bytes(png(image))
        Path(f"map{number}.png").write_bytes(png(image[:1]))
    Path("pairs.txt").write_text("".join(f"{number}.png map{number}.png\n" for number in range(len(images))))


def reader(kind, batch=1, settings="", transform="", tops="x label", block=None, **options):
    own = f'{block or BLOCKS[kind]} source: "pairs.txt" batch_size: {batch} {settings} }}'
    return build(layer("feed", kind, "", tops, f"{own} transform_param {{ {transform} }}"), **options)


@every_kind
def test_labels_follow_their_pixels_and_get_no_arithmetic(kind, mode):
    write_pairs([pictures(1, height=6 + n, seed=n)[0] for n in range(3)])
    net = reader(kind, 4, "shuffle: true", "crop_size: 4 mirror: true mean_value: [8, 0, 0] scale: 0.5")
    x, labels = take(net, 6)
    assert labels.shape == (24, 1, 4, 4)
    assert_array_equal(labels, x[:, :1] * 2 + 8)
    assert len({each.tobytes() for each in labels}) > 12


@every_kind
def test_resuming_and_sharding(kind):
    write_pairs(pictures(5))

    def make(batch, seed=0):
        caffelite.set_random_seed(seed)
        return reader(kind, batch, "shuffle: true rand_skip: 4", "crop_size: 4 mirror: true scale_factors: [1, 1.5, 2]")

    net, other = make(4), make(4, seed=1)
    first = take(net, 2)
    other.layers[0].resume(json.loads(json.dumps(net.layers[0].progress())))
    for got, want in zip(take(other, 3), take(net, 3)):
        assert_array_equal(got, want)
    ranks.set_solver_count(2)
    ranks.set_solver_rank(1)
    assert_array_equal(take(make(4))[1], first[1][4:])


@given(st.integers(2, 20), st.integers(2, 20), st.integers(1, 2))
def test_resizing_picks_labels_as_opencv_does(height, width, divisor):
    cv2 = pytest.importorskip("cv2")
    write_pairs(images := pictures(1))
    x, labels = take(
        reader("DenseImageData", 1, f"new_height: {height} new_width: {width} label_divide_factor: {divisor}")
    )
    assert_array_equal(x[0, 0], cv2.resize(images[0, 0], (width, height)))
    size = width // divisor, height // divisor
    assert_array_equal(labels[0, 0], cv2.resize(images[0, 0], size, interpolation=cv2.INTER_NEAREST))


def test_segnets_own_crop_and_mirror():
    write_pairs(images := pictures(1))
    net = reader("DenseImageData", 16, "crop_height: 2 crop_width: 5 mirror: true", phase=caffelite.TEST)
    centre = images[0, 0, 2:4, 1:6]
    assert {each.astype(np.uint8).tobytes() for each in take(net)[1]} == {centre.tobytes(), centre[:, ::-1].tobytes()}


def test_deeplab_pads_with_the_mean_and_the_ignored_label(mode):
    write_pairs(images := pictures(1, height=3, width=7))
    transform = "crop_size: 5 mean_value: 100.5"
    got = reader("ImageSegData", 1, "ignore_label: 300", transform, "x label size", phase=caffelite.TEST).forward()
    below = [(0, 0), (0, 0), (0, 2), (0, 0)]
    assert_close(got["x"], np.pad(images[..., 1:6] - 100.5, below))
    assert_array_equal(got["label"], np.pad(images[:, :1, :, 1:6].astype(int), below, constant_values=300))
    assert got["size"].tolist() == [[[[3, 5]]]]
    with pytest.raises(caffelite.DataError, match=r"0\.png: is 3 high and 7 wide, too small"):
        reader("DenseImageData", transform=transform)


@pytest.mark.parametrize(
    ("label_type", "line", "label"),
    [("NONE", "0.png", 255), ("NONE", "0.png absent.png", 255), ("IMAGE", "0.png 7", 7)],
)
def test_deeplabs_other_label_types(label_type, line, label):
    write_pairs(pictures(1))
    Path("pairs.txt").write_text(line)
    net = reader("ImageSegData", block=f"image_data_param {{ label_type: {label_type}")
    assert_array_equal(take(net)[1], np.full((1, 1, 6, 7), label))


def palette(labels):
    image = Image.frombytes("P", (7, 6), labels.astype(np.uint8).tobytes())
    image.putpalette([200, 10, 10, 0, 90, 0, 0, 0, 0, 255, 255, 0])
    return image


def netpbm(kind, most):
    def write(labels):
        body = (
            labels.astype(">u2" if most > 255 else "u1").tobytes()
            if kind == 5
            else " ".join(map(str, labels.flat)).encode()
        )
        Path("map").write_bytes(b"P%d 7 6 %d\n" % (kind, most) + body)

    return write


@pytest.mark.parametrize(
    ("classes", "write"),
    [
        (4, lambda labels: palette(labels).save("map", "PNG")),
        (4, lambda labels: palette(labels).save("map", "PNG", transparency=0)),
        (2, lambda labels: Image.fromarray(labels > 0).save("map", "PNG")),
        (60000, lambda labels: Image.fromarray(labels.astype(np.uint16)).save("map", "PNG")),
        (10**6, lambda labels: Image.fromarray(labels.astype(np.int32)).save("map", "TIFF")),
        (256, lambda labels: Image.fromarray(labels.astype(np.uint8)).convert("RGBA").save("map", "PNG")),
        (21, netpbm(5, 20)),
        (21, netpbm(2, 20)),
        (256, netpbm(5, 255)),
        (1000, netpbm(5, 999)),
    ],
)
def test_a_map_gives_the_numbers_that_it_stores(classes, write):
    write_pairs(pictures(1))
    write(labels := np.random.default_rng(0).integers(classes, size=(6, 7)))
    Path("pairs.txt").write_text("0.png map")
    assert_array_equal(take(reader("DenseImageData"))[1][0, 0], labels)


def test_a_grey_png_of_four_bits_is_not_stretched():
    write_pairs(pictures(1, height=1, width=2))
    with open("map0.png", "wb") as file:
        file.write(b"\x89PNG\r\n\x1a\n")
        putchunk(file, b"IHDR", bytes([0, 0, 0, 2, 0, 0, 0, 1, 4, 0, 0, 0, 0]))
        putchunk(file, b"IDAT", zlib.compress(b"\0\x3f"))
        putchunk(file, b"IEND")
    assert take(reader("DenseImageData"))[1].ravel().tolist() == [3, 15]


def test_names_may_hold_spaces():
    write_pairs(images := pictures(1))
    Path("0.png").rename("my cat 1.png")
    Path("map0.png").rename("its map.png")
    Path("pairs.txt").write_bytes(b"\xef\xbb\xbfmy cat 1.png  its map.png \r\n\r\nmy cat 1.png\tits map.png")
    assert_array_equal(take(reader("DenseImageData", 2))[1], images[[0, 0], :1])
    for name in "my", "cat 1.png  its map.png":
        Path(name).touch()
    with pytest.raises(caffelite.DataError, match=r"line 1: .* in 2 ways.*put a tab"):
        reader("DenseImageData")


@every_kind
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (png(pictures(1, 1, 7, 6)[0]), r"is 7 high and 6 wide, but its picture 1\.png is 6 high and 7 wide"),
        (png(pictures(1)[0]), r"holds the colour \(\d+, \d+, \d+\) at row 0, column 0"),
        (png(pictures(1, 1)[0])[:60], "the image is damaged"),
    ],
    ids=["size", "colour", "cut"],
)
def test_a_bad_map_is_named_even_when_resizing(kind, content, message):
    write_pairs(pictures(2))
    Path("map1.png").write_bytes(content)
    with pytest.raises(caffelite.DataError, match=rf"pairs\.txt: line 2: map1\.png: {message}"):
        reader(kind, 2, "new_height: 4 new_width: 4").forward()


def test_pictures_of_two_sizes_need_batches_of_one(mode):
    write_pairs([pictures(1)[0], pictures(1, height=3)[0]])
    net = reader("ImageLabelmapData")
    assert [take(net)[1].shape for _ in range(2)] == [(1, 1, 6, 7), (1, 1, 3, 7)]
    with pytest.raises(caffelite.DataError, match=r"line 2: 1\.png: has shape \(3, 3, 7\)"):
        reader("ImageLabelmapData", 2).forward()
