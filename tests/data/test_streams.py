"""What holds for every source: resumption, sharding, and threads that come and go."""

import gc
import json
import os
import subprocess
import sys
import threading

import pytest
from numpy.testing import assert_array_equal

import caffelite
from caffelite.data.workers import THREAD_NAME
from caffelite.process import ranks

from ..nets import ROOT, build, dense, layer, noise
from .sets import feed, pictures, reader, take, write_database, write_list, write_tables, write_windows

RANDOM = "crop_size: 4 mirror: true"
DATABASES = "Data", "LevelDB", "shuffled Data", "shuffled LevelDB"


@pytest.fixture(params=[*DATABASES, "ImageData", "HDF5Data", "WindowData", "MemoryData", "DummyData"])
def make(request):
    """Builds a net from a batch size and a seed, with all the randomness that its layer offers."""
    kind = "Data" if request.param in DATABASES else request.param
    backend = "leveldb" if "LevelDB" in request.param else "lmdb"
    order = "rand_skip: 20" + " cache: true shuffle: true" * ("shuffled" in request.param)
    write, settings, transform = {
        "Data": (lambda: write_database(pictures(7), backend=backend), order, RANDOM),
        "ImageData": (lambda: write_list(pictures(7)), "shuffle: true rand_skip: 5", RANDOM),
        "HDF5Data": (lambda: write_tables(3, 5, 1), "shuffle: true", ""),
        "WindowData": (lambda: write_windows(pictures(1)[0], "1 1 0 0 3 3", "2 1 1 1 5 4", "0 0 2 0 6 5"), "", RANDOM),
    }.get(kind, (lambda: None, "", ""))
    write()

    def make(batch, seed=0, phase=caffelite.TRAIN):
        caffelite.set_random_seed(seed)
        if kind == "DummyData":
            shapes = f'shape {{ dim: [{batch}, 3] }} shape {{ dim: {batch} }} data_filler {{ type: "gaussian" }}'
            return build(layer("feed", kind, "", "x label", f"dummy_data_param {{ {shapes} }}"), phase=phase)
        net = reader(kind, batch, settings, transform, backend, phase)
        if kind == "MemoryData":
            net.layers[0].set_arrays(noise(12, 3, 6, 7), noise(12))
        return net

    return make


def assert_same(got, want):
    for mine, theirs in zip(got, want, strict=True):
        assert_array_equal(mine, theirs)


def test_a_resumed_layer_goes_on_where_the_other_stopped(make, mode):
    net = make(4)
    take(net, 5)
    progress = json.loads(json.dumps(net.layers[0].progress()))
    assert progress["consumed"] == 20
    want, other = take(net, 6), make(4, seed=1)
    for resumed in other, net:
        resumed.layers[0].resume(progress)
        assert_same(take(resumed, 6), want)


def test_two_ranks_see_what_one_sees_at_twice_the_batch(make):
    whole, halves = make(4), []
    ranks.set_solver_count(2)
    for rank in 0, 1:
        ranks.set_solver_rank(rank)
        halves.append(make(2))
    for _ in range(6):
        want = take(whole)
        for rank, half in enumerate(halves):
            assert_same(take(half), [array[2 * rank : 2 * rank + 2] for array in want])
            assert half.layers[0].progress() == whole.layers[0].progress()


def test_test_nets_are_not_sharded(make):
    want = take(make(2, phase=caffelite.TEST), 3)
    ranks.set_solver_count(2)
    ranks.set_solver_rank(1)
    assert_same(take(make(2, phase=caffelite.TEST), 3), want)


def test_a_change_of_mode_loses_no_batch(make, gpu):
    want, net = take(make(2), 6), make(2)
    for at, set_mode in enumerate([caffelite.set_mode_gpu, caffelite.set_mode_cpu] * 3):
        set_mode()
        assert_same(take(net), [array[2 * at : 2 * at + 2] for array in want])


def test_threads_start_with_the_first_pass_and_end_with_the_net(make, mode):
    gc.collect()
    before = set(threading.enumerate())
    net = make(4)
    assert set(threading.enumerate()) <= before
    take(net)
    del net
    gc.collect()
    assert set(threading.enumerate()) <= before


def test_a_net_collected_on_its_own_worker_does_not_wait_for_itself(monkeypatch):
    write_list(pictures(2))
    net, joined = reader("ImageData", 2), []
    net.forward()
    monkeypatch.setattr(net.layers[0]._prefetcher._threads[0], "join", joined.append)
    collector = threading.Thread(target=net.layers[0]._stop, name=THREAD_NAME)
    collector.start()
    collector.join()
    assert not joined
    assert take(net)[1].tolist() == [0, 1]


@pytest.mark.parametrize("progress", [{}, {"seed": 1, "consumed": -1}, {"seed": "1", "consumed": 0}, None])
def test_a_damaged_position_is_refused(progress):
    write_tables(2)
    with pytest.raises(caffelite.ModelError, match="position is damaged"):
        reader("HDF5Data", 1).layers[0].resume(progress)


def test_data_layers_never_run_backward(mode):
    write_database(pictures(4))
    net = build(feed("Data", 2), dense("fc", "x", 4), layer("loss", "SoftmaxWithLoss", "fc label", "loss"))
    net.forward()
    net.backward()
    assert net.params["fc"][0].diff.any()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_reads_on_and_a_stuck_reader_does_not_block_exit():
    write_database(pictures(5))
    write_tables(5)
    write_list(pictures(2))
    os.remove("1.png")
    os.mkfifo("1.png")  # reading it never ends
    script = f"""
import os, sys, caffelite
caffelite.data.prefetch._PATIENCE = 0.2
*nets, stuck = [caffelite.Net.from_string(text) for text in {[feed(k, 1) for k in ("Data", "HDF5Data", "ImageData")]}]
[net.forward() for net in (*nets, stuck)]
if child := os.fork():
    assert os.waitpid(child, 0)[1] == 0
print([int(net.forward()["label"][0]) for net in nets for _ in range(6)])
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (0, f"{[1, 2, 3, 4, 0, 1] * 2}\n" * 2), done.stderr
