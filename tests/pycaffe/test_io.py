from io import BytesIO

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image

from caffelite import CaffeliteError, DataError, io
from caffelite.proto import caffe_pb2

from ..nets import assert_close, noise

RGB = np.random.default_rng(0).integers(0, 256, (6, 7, 3), np.uint8)
GREY = RGB[:, :, 0]
FLOATS = st.floats(width=32, allow_nan=False)


@given(arrays(np.float32, array_shapes(min_dims=0, max_dims=5, min_side=0), elements=FLOATS))
def test_a_blobproto_is_what_protobuf_would_write(array):
    blob = io.array_to_blobproto(array.T, diff=-array.T)
    flat = array.T.ravel()
    assert blob == caffe_pb2.BlobProto(shape={"dim": array.T.shape}, data=flat.tolist(), diff=(-flat).tolist())
    np.testing.assert_array_equal(io.blobproto_to_array(blob, return_diff=True), -array.T.astype(float), strict=True)
    first, _ = io.blobprotovector_str_to_arraylist(io.arraylist_to_blobprotovector_str([array, array.T]))
    np.testing.assert_array_equal(first, array.astype(float), strict=True)


def test_legacy_dimensions_win_and_doubles_are_read():
    blob = caffe_pb2.BlobProto(num=1, channels=2, height=1, width=1, shape={"dim": [2]}, double_data=[0.1, 0.2])
    assert io.blobproto_to_array(blob).tolist() == [[[[0.1]], [[0.2]]]]


@pytest.mark.parametrize("dtype, back", [("uint8", "uint8"), ("int32", "float64"), ("float32", "float64")])
def test_a_datum_round_trips(dtype, back):
    array = RGB.astype(dtype).transpose(2, 0, 1)
    datum = caffe_pb2.Datum.FromString(io.array_to_datum(array, np.int64(7)).SerializeToString())
    assert datum.label == 7 and bool(datum.data) == (dtype == "uint8")
    np.testing.assert_array_equal(io.datum_to_array(datum), array.astype(back), strict=True)
    assert io.datum_to_array(datum).flags.writeable and not io.array_to_datum(array).HasField("label")


def picture_of(kind):
    """A picture, its file's extension, and the values that it shows."""
    colour, grey = Image.fromarray(RGB), Image.fromarray(GREY)
    deep = GREY.astype(np.uint16) * 250
    palette = Image.fromarray(GREY % 4)
    palette.putpalette(RGB[0, :4].tobytes())
    palette.info["transparency"] = bytes([0, 100, 200, 255])
    return {
        "RGB": (colour, "png", RGB / 255),
        "RGBA": (Image.merge("RGBA", [*colour.split(), grey]), "png", RGB / 255),
        "CMYK": (colour.convert("CMYK"), "tiff", RGB / 255),
        "palette": (palette, "png", RGB[0][GREY % 4] / 255),
        "grey": (grey, "png", GREY / 255),
        "grey and alpha": (Image.merge("LA", [grey, grey]), "png", GREY / 255),
        "bits": (Image.fromarray(GREY > 99), "png", GREY > 99),
        "16-bit": (Image.fromarray(deep), "png", deep / 65535),
        "16-bit PGM": (Image.fromarray(deep), "pgm", deep / 65535),
        "float": (Image.fromarray(GREY / np.float32(255)), "tiff", GREY / 255),
    }[kind]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "kind", ["RGB", "RGBA", "CMYK", "palette", "grey", "grey and alpha", "bits", "16-bit", "16-bit PGM", "float"]
)
def test_load_image(kind, tmp_path):
    picture, extension, values = picture_of(kind)
    picture.save(path := tmp_path / f"image.{extension}")
    colour = np.broadcast_to(np.atleast_3d(values), RGB.shape)
    loaded, grey = io.load_image(path), io.load_image(BytesIO(path.read_bytes()), color=False)
    assert loaded.dtype == grey.dtype == np.float32 and loaded.flags.writeable
    assert_close(loaded, colour)
    assert_close(grey, colour @ [[0.2125], [0.7154], [0.0721]])


def test_an_unreadable_image_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.png: cannot be read") as caught:
        io.load_image(tmp_path / "absent.png")
    assert isinstance(caught.value, DataError)
    Image.fromarray(RGB).save(path := tmp_path / "cut.png")
    for length in (0, 20, 90):
        (tmp_path / "short.png").write_bytes(path.read_bytes()[:length])
        with pytest.raises(DataError, match=r"short\.png: cannot be read"):
            io.load_image(tmp_path / "short.png")


@pytest.mark.parametrize("channels, row", [(1, [3, 3, 9, 9]), (3, [3, 3, 9, 9]), (2, [0, 4, 8, 12])])
def test_resizing_aligns_centres_for_pictures_and_corners_otherwise(channels, row):
    resized = io.resize_image(np.broadcast_to([[0.0], [12.0]], (2, 2, channels)), (3, 4))
    assert resized.shape == (3, 4, channels) and resized.dtype == np.float32
    assert_close(resized[1, :, 0], row)


def test_resizing_keeps_the_range_of_bytes():
    assert_close(io.resize_image(np.full((4, 4, 3), 200, np.uint8), np.array([2.0, 3.0, 3])), np.full((2, 3, 3), 200))


@given(st.integers(1, 6), st.integers(1, 7))
def test_oversample(height, width):
    crops = io.oversample(iter([RGB // 2, RGB]), (height, width))[10:]
    down, across = 6 - height, 7 - width
    for index, (y, x) in enumerate([(0, 0), (0, across), (down, 0), (down, across), (down // 2, across // 2)]):
        assert_close(crops[index], RGB[y : y + height, x : x + width])
        assert_close(crops[index + 5], crops[index][:, ::-1])


def transformer(channels=3, transpose=True):
    made = io.Transformer({"data": (10, channels, 6, 7)})
    if transpose:
        made.set_transpose("data", (2, 0, 1))
    made.set_mean("data", np.arange(channels))
    made.set_raw_scale("data", 255)
    made.set_input_scale("data", 0.5)
    return made


@given(st.permutations(range(3)))
def test_preprocess_keeps_its_order_and_the_callers_array(swap):
    made, image = transformer(), noise(6, 7, 3)
    made.set_channel_swap("data", swap)
    prepared = made.preprocess("data", image)
    assert made.mean["data"].shape == (3, 1, 1) and prepared.dtype == np.float32
    assert_close(image, noise(6, 7, 3), 0)
    assert_close(prepared, ((image[:, :, swap] * 255 - [0, 1, 2]) / 2).transpose(2, 0, 1))
    before = prepared.copy()
    assert_close(made.deprocess("data", prepared[np.newaxis]), image)
    assert_close(prepared, before, 0)


def test_a_grey_image_is_resized_and_restored():
    made = transformer(channels=1)
    prepared = made.preprocess("data", np.full((20, 30), 0.5))
    assert_close(prepared, np.full((1, 6, 7), 255 / 4))
    assert_close(made.deprocess("data", prepared), np.full((6, 7, 1), 0.5))


def test_a_mean_file_is_resized_to_the_input(tmp_path):
    mean = np.broadcast_to(np.reshape([104.0, 117, 123], (3, 1, 1)), (1, 3, 16, 16))
    (tmp_path / "mean.binaryproto").write_bytes(io.array_to_blobproto(mean).SerializeToString())
    np.save(tmp_path / "mean.npy", mean[0])
    for source in (mean, tmp_path / "mean.binaryproto", str(tmp_path / "mean.npy")):
        made = transformer()
        made.set_mean("data", source)
        assert_close(made.mean["data"], mean[0, :, :6, :7])


MISTAKES = {
    "did you mean 'data'": lambda: transformer().preprocess("dat", RGB),
    "this NoneType": lambda: transformer().preprocess("data", None),
    "call set_transpose": lambda: transformer(transpose=False).preprocess("data", RGB),
    r"does not fit a mean of \(3, 1, 1\)": lambda: transformer().preprocess("data", GREY),
    "takes one image": lambda: transformer().deprocess("data", np.zeros((2, 3, 6, 7))),
    r"mean of shape \(2,\)": lambda: transformer().set_mean("data", np.zeros(2)),
    r"mean of shape \(6, 7, 3\)": lambda: transformer().set_mean("data", RGB),
    "is not a mean file": lambda: transformer().set_mean("data", __file__),
    "each of 3 axes once": lambda: transformer().set_transpose("data", (0, 0, 1)),
    "has 3 channels, but": lambda: transformer().set_channel_swap("data", (1, 0)),
    "does not fit in an image": lambda: io.oversample([RGB], (7, 7)),
    "positive height and width": lambda: io.resize_image(RGB, (0, 4)),
    "holds 1 values": lambda: io.blobproto_to_array(caffe_pb2.BlobProto(shape={"dim": [2]}, data=[1])),
    "not a BlobProtoVector": lambda: io.blobprotovector_str_to_arraylist(b"\x0a\x7f"),
    "not an array of shape": lambda: io.array_to_datum(GREY),
    "not 1.5": lambda: io.array_to_datum(RGB, 1.5),
    "encoded image": lambda: io.datum_to_array(caffe_pb2.Datum(encoded=True, data=b"x")),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_explained(message):
    with pytest.raises(CaffeliteError, match=message) as caught:
        MISTAKES[message]()
    assert isinstance(caught.value, ValueError)
