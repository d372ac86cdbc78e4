"""JPEGs that are decoded straight into a batch give what the same pictures give as raw records."""

import io
import threading
import time
from pathlib import Path

import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from PIL import Image

import caffelite
from caffelite.data import jpeg
from caffelite.data.records import RecordParser
from caffelite.data.workers import Workers
from caffelite.layers.data import prefetching
from caffelite.proto import caffe_pb2

from .sets import by_pillow, datum, pictures, reader, take, write_mean, write_records

SIZES = st.sampled_from([(12, 14), (12, 14), (12, 14), (10, 10), (11, 19), (40, 33)])
FORMS = st.sampled_from(["JPEG", "JPEG", "JPEG", "grey JPEG", "PNG"])


def encoded(size, form="JPEG", seed=0):
    content, image = io.BytesIO(), Image.fromarray(pictures(1, *size, 3, seed)[0])
    image.convert("L" if "grey" in form else "RGB").save(content, form.split()[-1], optimize=bool(seed % 2))
    return content.getvalue()


def write_files(files):
    records = [caffe_pb2.Datum(data=file, label=at, encoded=True).SerializeToString() for at, file in enumerate(files)]
    write_records(records)
    for at, file in enumerate(files):
        Path(f"{at}.jpg").write_bytes(file)
    Path("list.txt").write_text("".join(f"{at}.jpg {at}\n" for at in range(len(files))))


def assert_as_raw(files, batch, transform, grey=False, **options):
    def stream(kind):
        caffelite.set_random_seed(5)
        net = reader(kind, batch, f"is_color: {str(not grey).lower()}" * (kind == "ImageData"), transform, **options)
        return [take(net) for _ in range(14)]  # several for each slot

    transform += " force_gray: true" if grey else " force_color: true"
    write_files(files)
    found = stream("Data"), stream("ImageData")
    write_records([datum(by_pillow(file, grey), at) for at, file in enumerate(files)])
    for want, *each in zip(stream("Data"), *found):
        for got in each:
            assert_array_equal(got[0], want[0])
            assert_array_equal(got[1], want[1])


def test_any_mixture_of_sizes_and_formats_is_cropped_as_raw_records_are(mode, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(prefetching, "usable_cores", lambda: 16)

    @settings(max_examples=15)
    @given(st.lists(st.tuples(SIZES, FORMS), min_size=1, max_size=9), st.integers(1, 4), st.booleans(), st.booleans())
    def check(kinds, batch, rgb, training):
        monkeypatch.chdir(tmp_path_factory.mktemp("set"))
        transform = "crop_size: 10 mirror: true mean_value: [1, 2, 3] scale: 0.5" + " color_order: RGB" * rgb
        files = [encoded(*kind, seed) for seed, kind in enumerate(kinds)]
        assert_as_raw(files, batch, transform, phase=caffelite.TRAIN if training else caffelite.TEST)

    check()


@pytest.mark.parametrize("grey", [False, True])
def test_a_mean_file_follows_the_crop(mode, grey):
    write_mean(pictures(1, 1 if grey else 3, 24, 31)[0])
    files = [encoded((24, 31), "grey JPEG" if seed == 3 else "JPEG", seed) for seed in range(7)]
    assert_as_raw(files, 3, 'crop_size: 9 mirror: true mean_file: "mean.binaryproto" color_order: RGB', grey)


def test_each_batch_may_have_its_own_size(mode):
    sizes = [(8, 9), (8, 9), (8, 9), (8, 9), (17, 5), (17, 5)]
    assert_as_raw([encoded(size, seed=seed) for seed, size in enumerate(sizes)], 2, "mirror: true")


def test_only_a_slots_first_batch_needs_memory_of_its_own(monkeypatch):
    write_files([encoded((12, 14), seed=seed) for seed in range(5)])
    made, make = [], jpeg.Canvas.of_shape
    net = reader("Data", 3, "prefetch: 1", "crop_size: 11")
    monkeypatch.setattr(jpeg.Canvas, "of_shape", lambda shape: made.append(shape) or make(shape))
    take(net, 6)
    assert len(made) == 3


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (encoded((12, 14))[:-30], "damaged or truncated"),
        (encoded((12, 14))[:100], "damaged or truncated|not an image"),
        (encoded((7, 14)), "too small for crop_size 10"),
    ],
    ids=["pixels", "header", "small"],
)
def test_a_bad_jpeg_spoils_only_its_own_batch(bad, message):
    files = [bad if seed == 5 else encoded((12, 14), seed=seed) for seed in range(8)]
    write_files(files)
    net = reader("Data", 2, "prefetch: 1", "crop_size: 10", phase=caffelite.TEST)
    take(net, 2)
    with pytest.raises(caffelite.DataError, match=f"record '00000005'.*({message})"):
        take(net)
    assert_array_equal(take(net)[0], [by_pillow(file)[:, 1:11, 2:12] for file in files[6:]])


@given(st.binary(max_size=300), st.integers(-(2**31), 2**31 - 1), st.booleans(), st.booleans(), st.data())
def test_a_records_file_is_what_protobuf_finds(content, label, is_encoded, sized, data):
    sizes = {"channels": 3, "height": 300, "width": 70000} if sized else {}
    record = caffe_pb2.Datum(data=content, label=label, encoded=is_encoded, **sizes).SerializeToString()
    record = record[: data.draw(st.sampled_from([None, None, -1, -2, 5]))] + data.draw(st.binary(max_size=2))
    try:
        want = caffe_pb2.Datum.FromString(record)
    except DecodeError:
        with pytest.raises(caffelite.DataError, match="not a Datum"):
            RecordParser().file(memoryview(record))
    else:
        file, label, start = RecordParser().file(memoryview(record))
        assert (file, label) == (want.data * want.encoded, tuple(want.labels) or want.label)
        assert start < 0 or record[start:].startswith(file)


def test_slow_files_are_read_by_several_threads():
    def read(number):
        time.sleep(0.01)
        return number, threading.get_ident()

    with Workers() as workers:
        workers._size = 4
        numbers, threads = zip(*workers.map_if_slow(read, range(12)))
    assert numbers == tuple(range(12)) and len(set(threads)) > 1
