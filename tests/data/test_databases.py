import contextlib
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import caffelite
from caffelite import DataError
from caffelite.data.databases import Database, each_record
from caffelite.data.records import RecordParser
from caffelite.proto import caffe_pb2

from .sets import datum, pictures, reader, take, write_database, write_records


@pytest.mark.parametrize("form", ["raw", "float", "encoded"])
def test_records_come_in_order_and_wrap_round(form, backend, mode):
    images = pictures(5) / np.float32(3) if form == "float" else pictures(5)
    write_database(images, backend=backend, encoded=form == "encoded")
    x, labels = take(reader("Data", 3, backend=backend), 12)
    assert_array_equal(labels, np.arange(36) % 5)
    assert_array_equal(x, images[np.arange(36) % 5])


def test_large_batches_are_copied_in_parts(mode):
    images = pictures(5, 3, 512, 512)
    write_database(images)
    assert_array_equal(take(reader("Data", 17), 2)[0], images[np.arange(34) % 5])


def test_one_batch_may_mix_raw_float_and_encoded_records(mode):
    images = pictures(3)
    write_records([datum(images[0], -7), datum(images[1] + np.float32(0.5), 300), datum(images[2], 2**20, True)])
    x, labels = take(reader("Data", 3), 2)
    assert_array_equal(x[3:], images + np.reshape([0, 0.5, 0], (3, 1, 1, 1)))
    assert_array_equal(labels[3:], [-7, 300, 2**20])


@given(st.binary(max_size=20), st.sampled_from([b"", b"\x28\x05", b"\x28\x85\x01\x38\x00", b"\x08\x01"]))
def test_the_shortcut_for_raw_records_agrees_with_protobuf(noise, tail):
    parser, image = RecordParser(), pictures(1)[0]
    parser.parse(datum(image, 1))
    assert parser.view(datum(image, 9))[1] == 9
    for record in datum(image, None) + tail, datum(image, None) + tail + noise, datum(image, 3)[: -1 - len(noise)]:
        if quick := parser.view(memoryview(record)):
            whole = parser.parse(record)
            assert_array_equal(quick[0], whole[0])
            assert quick[1] == whole[1]


def test_rand_skip_follows_the_seed(backend):
    write_database(pictures(9), backend=backend)
    starts = {int(take(reader("Data", 1, "rand_skip: 4", backend=backend))[1][0]) for _ in range(30)}
    assert starts == {0, 1, 2, 3}


def test_nvcaffes_shuffle_orders_each_epoch_after_the_first(backend, caplog):
    images = pictures(70)
    write_database(images, backend=backend)
    x, labels = take(reader("Data", 40, "cache: true shuffle: true threads: 2", backend=backend), 7)
    epochs = labels.astype(int).reshape(4, 70)
    assert_array_equal(np.sort(epochs), [epochs[0]] * 4)
    assert len({tuple(epoch) for epoch in epochs}) == 4
    assert_array_equal(x, images[epochs.ravel()])
    assert "no effect" not in caplog.text
    for more, phase in ("", caffelite.TRAIN), ("cache: true", caffelite.TEST):
        net = reader("Data", 140, f"shuffle: true {more}", backend=backend, phase=phase)
        assert_array_equal(take(net)[1], np.arange(140) % 70)
    assert caplog.text.count("shuffle has no effect without `cache: true`") == 1


def test_nets_share_a_database_and_survive_a_change_of_folder(backend):
    write_database(pictures(5), backend=backend)
    first, second = reader("Data", 2, backend=backend), reader("Data", 3, backend=backend)
    os.chdir("..")
    assert [take(net)[1].tolist() for net in (first, second, first)] == [[0, 1], [0, 1, 2], [2, 3]]
    del first
    assert take(second)[1].tolist() == [3, 4, 0]


def test_sizes_may_change_between_batches_but_not_within_one(mode):
    images = [pictures(1, 3, height)[0] for height in (4, 4, 9, 9, 4, 5)]
    write_database(images)
    net = reader("Data", 2)
    for at in 0, 2:
        assert_array_equal(take(net)[0], images[at : at + 2])
    with pytest.raises(DataError, match=r"db: record '00000005': has shape \(3, 5, 7\).*'00000004'.*\(3, 4, 7\)"):
        net.forward()


@pytest.mark.parametrize(("setting", "channels"), [("force_color: true", 3), ("force_gray: true", 1)])
def test_encoded_grey_and_colour_images_can_be_forced_together(setting, channels):
    grey = pictures(1, 1)[0]
    write_database([grey, grey.repeat(3, axis=0)], encoded=True)
    with pytest.raises(DataError, match="force_color"):
        reader("Data", 2).forward()
    assert_array_equal(take(reader("Data", 2, transform=setting))[0], np.broadcast_to(grey, (2, channels, 6, 7)))


@pytest.mark.parametrize(
    "bad",
    [
        b"\xff\xff\xff",
        b"",
        datum(pictures(1)[0], 1)[:-9],
        caffe_pb2.Datum(channels=3, height=6, width=7, data=b"short").SerializeToString(),
        caffe_pb2.Datum(channels=-1, height=-1, width=1, data=b"x").SerializeToString(),
        caffe_pb2.Datum(data=b"<html>", encoded=True).SerializeToString(),
    ],
    ids=range(6),
)
def test_a_damaged_record_raises_at_its_own_batch_and_the_net_goes_on(bad, mode):
    write_records([bad if label == 4 else datum(image, label) for label, image in enumerate(pictures(8))])
    net = reader("Data", 2)
    assert take(net, 2)[1].tolist() == [0, 1, 2, 3]
    with pytest.raises(DataError, match=r"'feed'.*db: record '00000004'"):
        net.forward()
    assert take(net)[1].tolist() == [6, 7]


def test_missing_empty_and_mistaken_databases_are_named(backend):
    with pytest.raises(DataError, match="db: there is no such database"):
        reader("Data", 1, backend=backend)
    os.mkdir("db")
    with pytest.raises(DataError, match="db: is not a database"):
        reader("Data", 1, backend=backend)
    write_records([], backend=backend)
    with pytest.raises(DataError, match="db: the database is empty"):
        reader("Data", 1, backend=backend)
    with pytest.raises(DataError, match=f"but this is {backend.upper()}"):
        reader("Data", 1, backend="lmdb" if backend == "leveldb" else "leveldb")


@pytest.mark.parametrize("kept", [0, 100, 20_000])
def test_a_truncated_lmdb_is_refused(kept):
    write_database(pictures(4, 3, 64, 64))
    os.truncate("db/data.mdb", kept)
    with pytest.raises(DataError, match=r"db: (is truncated|cannot be opened)"):
        reader("Data", 1)


def test_reading_an_lmdb_writes_nothing():
    write_database(pictures(2))
    os.remove("db/lock.mdb")
    os.chmod("db/data.mdb", 0o444)
    assert take(reader("Data", 2))[1].tolist() == [0, 1]
    assert os.listdir("db") == ["data.mdb"]


def test_a_leveldb_that_another_process_holds_is_refused():
    write_database(pictures(2), backend="leveldb")
    script = "import plyvel; db = plyvel.DB('db'); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with pytest.raises(DataError, match="another process has locked it"):
            reader("Data", 1, backend="leveldb")
        holder.communicate(b"\n")


def test_a_database_that_vanishes_after_set_up_may_come_back():
    write_database(pictures(3))
    net = reader("Data", 1, "prefetch: 1", phase=caffelite.TEST)
    Path("db").rename("away")
    with pytest.raises(DataError, match="no such database"):
        net.forward()
    Path("away").rename("db")
    net.layers[0].resume(net.layers[0].progress())  # drops what was read ahead
    assert take(net)[1].tolist() == [1]


def lmdb_versions():
    """The module writes LMDB 1.0's format too, from its own version 3 on, but fails to under Wine."""
    lmdb = pytest.importorskip("lmdb")
    has_both = int(lmdb.__version__.split(".")[0]) >= 3 and os.name != "nt"
    return [{"lib_version": 0}, {"lib_version": 1}] if has_both else [{}]


SIZES = st.sampled_from([0, 1, 7, 900, 2030, 4080, 4081, 9000])
EDITS = st.lists(st.tuples(st.integers(0, 300), st.integers(1, 150), st.none() | SIZES), min_size=1, max_size=4)


@settings(max_examples=30)
@given(st.lists(EDITS, min_size=1, max_size=4), st.sampled_from([1, 400]))
def test_an_lmdb_reads_as_its_own_library_reads_it_after_any_edits(commits, key_size):
    for version in lmdb_versions():
        options = {"map_size": 1 << 26, "sync": False, **version}
        with tempfile.TemporaryDirectory() as folder, pytest.importorskip("lmdb").open(folder, **options) as handle:
            for edits in commits:
                with handle.begin(write=True) as writing:
                    writing.put(b"kept", b"")
                    for first, count, size in edits:
                        for number in range(first, first + count):
                            key = (b"%d" % number).ljust(key_size)
                            writing.delete(key) if size is None else writing.put(key, random.randbytes(size))
            with handle.begin() as reading, Database(folder, "lmdb").cursor() as cursor:
                want = list(reading.cursor())
                assert cursor.records(range(len(want))[::-1]) == want[::-1]
                assert list(each_record(cursor)) == want


@pytest.mark.skipif(os.name == "nt", reason="there a file is as long as its map")
def test_an_lmdb_may_end_before_its_last_free_pages():
    images = pictures(14, 3, 32, 32)
    with pytest.importorskip("lmdb").open("db") as handle:
        for count in 4, 4, 4, 14:
            with handle.begin(write=True) as writing:
                for label in range(4 if count == 14 else 0, count):
                    writing.put(b"%04d" % label, datum(images[label], label))
                for label in range(4, count):
                    writing.delete(b"%04d" % label)
        assert os.path.getsize("db/data.mdb") < (handle.info()["last_pgno"] + 1) * handle.stat()["psize"]
    assert_array_equal(take(reader("Data", 4))[0], images[:4])


@given(st.integers(0, 40_000), st.binary(min_size=1, max_size=4), st.booleans())
def test_a_damaged_lmdb_is_read_or_raises_our_error(at, noise, cut):
    if not os.path.exists("db"):
        write_records([b"x" * size for size in [900] * 9 + [5000]])
    content = Path("db/data.mdb").read_bytes()
    at = (at // 200 * 4096 + at % 200) % len(content)  # where pages have their structure
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "data.mdb").write_bytes(content[:at] + (b"" if cut else noise + content[at + len(noise) :]))
        with contextlib.suppress(DataError), Database(folder, "lmdb").cursor() as cursor:
            assert len(list(each_record(cursor))) == cursor.count
            assert not cut or at > len(content) - 4096


def test_the_script_may_open_the_lmdb_before_or_after_the_net():
    write_database(pictures(3))
    lmdb = pytest.importorskip("lmdb")
    with lmdb.open("db", readonly=True):
        net = reader("Data", 2)
        assert take(net)[1].tolist() == [0, 1]
    with lmdb.open("db") as handle:
        assert handle.stat()["entries"] == 3
        assert take(net)[1].tolist() == [2, 0]


def test_an_lmdb_may_be_one_file_far_longer_than_its_pages():
    with pytest.importorskip("lmdb").open("db", 1 << 26, subdir=False, writemap=True) as handle:
        with handle.begin(write=True) as writing:
            writing.put(b"only", datum(pictures(1)[0], 5))
        assert take(reader("Data", 2))[1].tolist() == [5, 5]


def test_a_reader_follows_commits_to_its_lmdb():
    write_records([b"old"])
    with Database("db", "lmdb").cursor() as cursor, pytest.importorskip("lmdb").open("db") as handle:
        for number in range(5):
            with handle.begin(write=True) as writing:
                writing.put(b"%08d" % number, b"new" * 3000)
        assert [value for _, value in each_record(cursor)] == [b"new" * 3000] * 5
