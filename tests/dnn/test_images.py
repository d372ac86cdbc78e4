import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from caffelite import DataError, dnn

sides = st.integers(1, 40)
means = st.sampled_from([None, 127.5, (104, 177.0, 123), (1, 2, 3, 4)])


def picture(height, width, channels, dtype=np.uint8):
    shape = (height, width, channels) if channels else (height, width)
    return (np.random.default_rng(height).random(shape) * 256).astype(dtype)


@settings(max_examples=300)
@given(
    st.builds(
        picture, sides, sides, st.sampled_from([0, 1, 3, 4]), st.sampled_from([np.uint8, np.float32, np.float64])
    ),
    st.none() | st.tuples(sides, sides),
    means,
    st.sampled_from([1, 0.007843]),
    st.booleans(),
    st.booleans(),
)
def test_blob_from_image_matches_opencv(image, size, mean, scale, swap, crop):
    cv2 = pytest.importorskip("cv2")
    got, want = (module.blobFromImage(image, scale, size, mean, swap, crop) for module in (dnn, cv2.dnn))
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    np.testing.assert_allclose(got, want, rtol=0, atol=0 if image.dtype == np.uint8 else 2e-3 * scale)


def test_a_batch_of_bytes_takes_the_first_images_size():
    cv2 = pytest.importorskip("cv2")
    images = [picture(9, 7, 3), picture(30, 21, 3)[::-1, :, ::-1]]
    got = dnn.blobFromImages(images, swapRB=True, ddepth=dnn.CV_8U)
    np.testing.assert_array_equal(got, cv2.dnn.blobFromImages(images, swapRB=True, ddepth=cv2.CV_8U), strict=True)


def test_the_order_is_swap_subtract_scale():
    image = np.array([[[10, 20, 30]]], np.float32)
    assert dnn.blobFromImage(image, 2, mean=1, swapRB=True).ravel().tolist() == [58, 40, 20]
    assert image.ravel().tolist() == [10, 20, 30]


@pytest.mark.parametrize(
    ("image", "options", "message"),
    [
        (None, {}, "cv2.imread gives None"),
        ("cat.jpg", {}, "must hold numbers"),
        (picture(3, 8, 8), {}, r"not shape \(3, 8, 8\)"),
        (picture(0, 8, 3), {}, "not shape"),
        (picture(4, 4, 3), {"size": (0, 3)}, "size is"),
        (picture(4, 4, 3), {"size": 3}, "size is"),
        (picture(4, 4, 3), {"mean": np.ones((3, 4, 4))}, "at most 4"),
        (picture(4, 4, 3), {"ddepth": 6}, "ddepth is 6"),
        (picture(4, 4, 3), {"ddepth": dnn.CV_8U, "mean": 1}, "takes no mean"),
    ],
)
def test_bad_images(image, options, message):
    with pytest.raises(DataError, match=message):
        dnn.blobFromImage(image, **options)


boxes = st.lists(st.tuples(*[st.integers(0, 9)] * 4, st.integers(0, 10)), max_size=30)


@settings(max_examples=150)
@given(boxes, st.sampled_from([0, 0.3, 0.5, 0.8]), st.sampled_from([1, 0.9]), st.sampled_from([0, 4]))
def test_nms_matches_opencv(rows, overlap, eta, top_k):
    cv2 = pytest.importorskip("cv2")
    arguments = [row[:4] for row in rows], [row[4] / 10 for row in rows], 0.2, overlap, eta, top_k
    got, want = dnn.NMSBoxes(*arguments), cv2.dnn.NMSBoxes(*arguments)
    assert type(got) is type(want) and list(got) == list(want)


def test_nms_needs_a_score_for_each_box():
    with pytest.raises(DataError, match="2 scores need as many boxes"):
        dnn.NMSBoxes([[0, 0, 1, 1]], [1, 1], 0, 0.5)
