"""The GPU gives a JPEG the pixels that Pillow gives it, or leaves it to the host."""

import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from PIL import Image

from caffelite.data.baseline import baseline
from caffelite.data.gpu_jpeg import Files, GpuDecoder
from caffelite.data.jpeg import planes_of
from caffelite.data.resize import resize
from caffelite.data.slot import Slot
from caffelite.devices import cuda

from .sets import by_pillow, pictures

SAMPLINGS = "4:4:4", "4:2:2", "4:2:0", "grey"


def encoded(height, width, sampling="4:2:0", detail=8, **options):
    image = Image.fromarray(resize(pictures(1, 3, detail, detail)[0], height, width).transpose(1, 2, 0))
    content, own = io.BytesIO(), {} if sampling == "grey" else {"subsampling": sampling}
    image.convert("L" if sampling == "grey" else "RGB").save(content, "JPEG", **own, **options)
    return content.getvalue()


def on_gpu(content, channels=3, new_size=None):
    """None if it is left to the host."""
    if (header := baseline(content, heeds_exif=True)) is None:
        return None
    slot, shape = Slot(gpu=True), (channels, *(new_size or header.shape[1:]))
    slot.lay_out(((1,), np.int32))
    files = Files([content] * 2, np.array([-1, 3]), b"abc" + content + bytes(len(content) % 2 * 300))
    if not GpuDecoder(new_size).decode(files, [header] * 2, np.zeros((2, 2), int), shape, slot):
        return None
    made = slot.upload()[0]
    cuda.download(pixels := np.empty(made.shape, made.dtype), made)
    return planes_of(pixels)[1]


def test_any_size_sampling_and_quality(gpu):
    @settings(max_examples=120)
    @given(st.integers(1, 90), st.integers(5, 90), st.sampled_from(SAMPLINGS), st.data())
    def check(height, width, sampling, data):
        detail, quality, grey = data.draw(st.tuples(st.integers(1, 90), st.integers(1, 100), st.booleans()))
        content = encoded(height, width, sampling, detail, quality=quality, optimize=data.draw(st.booleans()))
        assert_array_equal(on_gpu(content, 1 if grey else 3), by_pillow(content, grey))

    check()


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("detail", [1, 40, 400])
def test_a_picture_that_all_threads_share(gpu, sampling, detail):
    content = encoded(333, 401, sampling, detail, quality=97)
    assert_array_equal(on_gpu(content), by_pillow(content))


def test_resizing(gpu):
    @settings(max_examples=40)
    @given(*[st.integers(5, 70)] * 2, st.tuples(*[st.integers(1, 90)] * 2), st.booleans())
    def check(height, width, new_size, grey):
        content = encoded(height, width, detail=50)
        assert_array_equal(on_gpu(content, 1 if grey else 3, new_size), resize(by_pillow(content, grey), *new_size))

    check()


def test_damage_is_left_to_the_host_or_gives_its_pixels(gpu):
    random, decoded = np.random.default_rng(0), []
    for trial in range(400):
        content = bytearray(encoded(40, 33, SAMPLINGS[trial % 4], 20, optimize=True))
        at = random.integers(2, len(content) - 2)
        content[at : at + random.choice([1, 1, 1, 0, 9])] = random.bytes(1)
        decoded.append((pixels := on_gpu(bytes(content))) is not None)
        if decoded[-1]:
            assert_array_equal(pixels, by_pillow(bytes(content)), f"trial {trial}")
    assert 40 < sum(decoded) < 360


@pytest.mark.parametrize(
    "options", [{"progressive": True}, {"restart_marker_rows": 1}, {"keep_rgb": True}, {"exif": b"Exif\0\0II"}], ids=str
)
def test_other_kinds_are_left_to_the_host(options):
    assert baseline(encoded(20, 20, "4:4:4"), heeds_exif=True).blocks == 27
    assert baseline(encoded(20, 20, "4:4:4", **options), heeds_exif=True) is None


@given(st.integers(0, 640), st.binary(max_size=3), st.integers(0, 700))
def test_a_damaged_header_never_points_outside_its_file(at, noise, cut):
    content = encoded(20, 20)
    content = content[:at] + noise + content[at + cut % (len(content) - at - 1) :]
    if header := baseline(content, heeds_exif=True):
        scan, *places = np.frombuffer(header.fields, np.int32)[5:]
        assert max(places) + 16 < scan <= len(content)
