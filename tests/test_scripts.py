"""What scripts and servers do to a net, beyond running it."""

import copy
import itertools
import pickle
import signal
import threading

import numpy as np
import pytest

import caffelite
from caffelite import ModelError
from caffelite.devices import memory, tensor
from caffelite.devices.interrupts import Gate, uninterrupted
from caffelite.engines.numba import base

from .nets import assert_close, build, conv, dense, inputs, layer, noise

TWINS = inputs(x=(2, 4)), dense("left", "x", 3), dense("right", "x", 3)
COPIERS = [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))]


def product(net, name, x):
    return x @ net.params[name][0].data.T + net.params[name][1].data


def fitting(*names):
    losses = (layer(f"{name}_loss", "EuclideanLoss", f"{name} y", f"{name}_loss") for name in names)
    net = build(inputs(x=(2, 4), y=(2, 3)), *(dense(name, "x", 3) for name in names), *losses, force_backward=False)
    net.blobs["x"].data[...], net.blobs["y"].data[...] = noise(2, 4), noise(2, 3, seed=1)
    return net


def weight_gradient(net, name):
    return (product(net, name, noise(2, 4)) - noise(2, 3, seed=1)).T @ noise(2, 4) / 2


def test_assigned_blobs_are_used_shared_and_saved(mode, tmp_path):
    net, other, x = build(*TWINS), build(*TWINS), noise(2, 4)
    net.forward(x=x)
    net.params["right"][0], net.params["left"] = net.params["left"][0], other.params["left"]
    net.layer_dict["right"].blobs[1] = bias = caffelite.Blob((3,))
    for step in range(3):
        bias.data[...], other.params["left"][0].data[...] = step, noise(3, 4, seed=step)
        found = net.forward(x=x)
        assert_close(found["left"], product(other, "left", x))
        assert_close(found["right"], x @ net.params["right"][0].data.T + step)
    for save in net.save, net.save_hdf5:
        save(tmp_path / "weights")
        assert_close(build(*TWINS, weights=tmp_path / "weights").forward(x=x)["right"], net.blobs["right"].data)


def test_a_blob_that_does_not_fit_is_refused_and_changes_nothing():
    net = build(*TWINS)
    before = list(net.params["left"])
    with pytest.raises(ModelError, match=r"'left'.*\(3, 4\).*\(4, 3\)"):
        net.params["left"][0] = caffelite.Blob((4, 3))
    with pytest.raises(ModelError, match="float64"):
        net.params["left"][0] = caffelite.Blob((3, 4), np.float64)
    with pytest.raises(TypeError, match=r"not a ndarray.*data\[\.\.\.\]"):
        net.params["left"][0] = noise(3, 4)
    with pytest.raises(ModelError, match="'left'"):
        net.params["left"].pop()
    with pytest.raises(ModelError, match="did you mean 'left'"):
        net.params["lft"] = before
    assert net.params["left"] == before


def test_a_blob_in_two_layers_learns_from_both(mode):
    net = fitting("left", "right")
    sgd = caffelite.SGD(net, 0.1)
    net.params["right"][0] = net.params["left"][0]
    for _ in range(3):
        want = net.params["left"][0].data - 0.1 * (weight_gradient(net, "left") + weight_gradient(net, "right"))
        sgd.step()
        assert_close(net.params["right"][0].data, want)


def test_a_blob_in_two_nets_learns_in_each(mode):
    nets = fitting("fc"), fitting("fc")
    displaced = nets[1].params["fc"][0]
    nets[1].params["fc"][0], kept = nets[0].params["fc"][0], displaced.data.copy()
    solvers = [caffelite.SGD(net, 0.1) for net in nets]
    for turn in 0, 1, 1, 1, 0, 1:
        want = nets[turn].params["fc"][0].data - 0.1 * weight_gradient(nets[turn], "fc")
        solvers[turn].step()
        assert_close(nets[1 - turn].params["fc"][0].data, want)
    assert np.array_equal(displaced.data, kept) and not displaced.diff.any()


def test_ending_a_sharing_by_name_runs_and_saves_but_is_not_learnt(tmp_path):
    layers = inputs(x=(2, 4)), *(dense(name, "x", 3, 'param { name: "w" } loss_weight: 1') for name in "ab")
    net = build(*layers)
    net.params["b"][0] = caffelite.Blob((3, 4))
    net.save_hdf5(tmp_path / "weights")
    apart = build(inputs(x=(2, 4)), dense("a", "x", 3), dense("b", "x", 3), weights=tmp_path / "weights")
    for each in apart, copy.deepcopy(net):
        assert each.params["a"][0].data.any() and not each.params["b"][0].data.any()
    with pytest.raises(ModelError, match=r"'b'.*cannot be learnt"):
        caffelite.SGD(net, 0.1).step()


@caffelite.register_layer("Counter")
class Counter(caffelite.Layer):
    def setup(self, bottom, top):
        self.blobs.add_blob(1)
        self.view, self.lock, self.passes = self.blobs[0].data, threading.Lock(), 0

    def reshape(self, bottom, top):
        top[0].reshape(bottom[0].shape)

    def forward(self, bottom, top):
        self.passes += 1
        top[0].data[...] = bottom[0].data * self.passes + self.view


@pytest.mark.parametrize("duplicate", COPIERS)
@pytest.mark.parametrize("keep", [None, ()])
def test_a_copy_is_whole_and_on_its_own(mode, duplicate, keep):
    layers = inputs(x=(1, 2, 4, 4)), conv("c", "x", 2), layer("count", "Counter", "c", "y")
    net = build(*layers, layer("drop", "Dropout", "y", "y"), phase=caffelite.TEST, precision="fp64", keep=keep)
    net.set_engine("c", "NUMPY")
    net.blobs["x"].reshape(3, 2, 5, 5)
    net.note, first = ["mine"], net.forward(x=noise(3, 2, 5, 5))["y"].copy()
    twin = duplicate(net)
    assert twin.note == ["mine"] and twin.engines["c"] == "NUMPY" and twin.blobs["y"].data.dtype == np.float64
    assert np.array_equal(twin.blobs["y"].data, first)
    with pytest.raises(ModelError, match="needs a forward pass"):
        twin.backward()
    twin.params["count"][0].data[...] = 7
    assert_close(twin.forward()["y"], 2 * first + 7)
    assert np.array_equal(net.blobs["y"].data, first) and not net.params["count"][0].data.any()


@pytest.mark.parametrize("duplicate", COPIERS)
def test_copies_of_data_layers_blobs_and_solvers(duplicate):
    own = "memory_data_param { batch_size: 1 channels: 1 height: 1 width: 1 }"
    net = build(layer("in", "MemoryData", "", "x label", own), dense("fc", "x", 2))
    net.set_input_arrays(noise(4, 1, 1, 1), np.arange(4, dtype=np.float32))
    net.forward()
    assert duplicate(net).forward()["label"] == 1 == net.forward()["label"]
    params = duplicate(net.params)
    params["fc"][0].data[...] += 1
    assert_close(params["fc"][0].data, net.params["fc"][0].data + 1)
    with pytest.raises(TypeError, match="snapshot"):
        duplicate(caffelite.SGD(fitting("fc"), 0.1))


def test_threads_that_share_a_net_get_their_own_answers(mode):
    net = build(inputs(x=(2, 8, 24, 24)), conv("a", "x", 8), layer("up", "Power", "a", "a", "power_param { shift: 1 }"))
    wanted, wrong = [net.forward(x=noise(2, 8, 24, 24, seed=seed))["a"].copy() for seed in range(4)], []

    def serve(seed):
        x = noise(2, 8, 24, 24, seed=seed)
        answers = [(net.forward(x=x)["a"], net.blobs["a"].data)[0] for _ in range(40)]
        wrong.append(sum(not np.array_equal(answer, wanted[seed]) for answer in answers))

    threads = [threading.Thread(target=serve, args=(seed,)) for seed in range(4)]
    for step in threading.Thread.start, threading.Thread.join:
        for thread in threads:
            step(thread)
    assert wrong == [0] * 4


@pytest.mark.parametrize("keep", [None, ()])
@pytest.mark.parametrize("limit", [1 << 20, 6 << 20], ids=["at the input", "further on"])
def test_a_net_outlives_an_image_that_it_has_no_room_for(monkeypatch, keep, limit):
    def scarce(count, dtype, allocate=memory.aligned_zeros):
        if count * np.dtype(dtype).itemsize > 4 * limit:
            raise MemoryError
        return allocate(count, dtype)

    net, x = build(inputs(x=(1, 1, 8, 8)), conv("a", "x", 8), conv("b", "a", 1), keep=keep), noise(1, 1, 8, 8)
    want = net.forward(x=x)["b"].copy(), net.backward(b=x)["x"].copy()
    monkeypatch.setattr(memory, "aligned_zeros", scarce)
    net.blobs["x"].reshape(1, 1, 2000, 2000)
    with pytest.raises(ModelError, match=r"layer 'a'.*no room"):
        net.forward()
    net.blobs["x"].reshape(x.shape)
    assert np.array_equal((net.forward(x=x)["b"], net.backward(b=x)["x"]), want)


def test_a_refused_size_does_not_stick_to_a_blob():
    blob = caffelite.Blob((2**19, 2**20))
    blob.reshape(3)
    assert not blob.data.any() and not tensor.is_leased(blob.data.copy()) and tensor.is_leased(blob.diff[1:])


def test_tables_for_old_sizes_are_dropped_but_a_pyramids_stay():
    net = build(inputs(x=(1, 1, 8, 8)), conv("a", "x", 1), force_backward=False)

    def run(sides):
        before = memory.Tables.bytes_made
        for side in sides:
            net.blobs["x"].reshape(1, 1, side, 1200)
            net.forward()
        return memory.Tables.bytes_made - before

    pyramid = [1200 >> level for level in range(8)]
    heaviest = run(pyramid[:1])
    assert run(pyramid) > 0 == run(pyramid)
    run(range(1199, 1190, -1))
    assert sum(table.nbytes for table in base._tables.values()) < 4 * heaviest


def test_a_layer_at_a_time_binds_each_layer_once(monkeypatch):
    names = [f"h{at}" for at in range(100)]
    net = build(inputs(h0=(2, 2)), *(dense(top, bottom, 2) for bottom, top in itertools.pairwise(names)))
    net.after_forward(lambda _: None)
    net.after_backward(lambda _: None)
    want = [(net.forward(h0=noise(2, 2))["h99"].copy(), net.backward()) for _ in range(2)][-1][0]
    monkeypatch.setattr(caffelite.plan.tasks.LayerTask, "bind", None)
    assert np.array_equal(net.forward()["h99"], want)
    net.backward()


def test_kernels_flush_subnormals_on_every_thread_and_leave_the_caller_alone():
    net = build(inputs(x=(512, 256)), dense("fc", "x", 256))
    net.params["fc"][0].data[...], net.params["fc"][1].data[...] = 1e-22, 0
    assert not net.forward(x=np.full((512, 256), 1e-20))["fc"].any()
    assert np.float32(1e-30) * np.float32(1e-10) > 0


def test_signals_wait_at_a_closed_gate_unless_they_are_repeated():
    before, reached = signal.getsignal(signal.SIGINT), []
    for times, hold in (1, lambda gate: gate.closed()), (2, lambda gate: gate.closed()), (3, lambda _: uninterrupted()):
        with pytest.raises(KeyboardInterrupt), Gate() as gate, hold(gate):
            for _ in range(times):
                signal.raise_signal(signal.SIGINT)
            reached.append(times)
    assert reached == [1, 3] and signal.getsignal(signal.SIGINT) is before


def test_pycaffes_indices_and_paths_as_bytes(tmp_path):
    (tmp_path / "net").write_text("".join(TWINS))
    net = caffelite.Net(bytes(tmp_path / "net"), caffelite.TEST)
    for save in net.save, net.save_hdf5:
        save(bytes(tmp_path / "weights"))
        again = caffelite.Net(bytes(tmp_path / "net"), bytes(tmp_path / "weights"), caffelite.TEST)
        assert np.array_equal(again.params["left"][0].data, net.params["left"][0].data)
    assert [net._blob_names[at] for at in net._outputs] == net.outputs and net._inputs == [0]
    assert net._bottom_ids(1) == [0] and net._blobs[net._top_ids(2)[0]] is net.blobs["left"]


def test_misplaced_arguments_are_named():
    with pytest.raises(ModelError, match=r"by keyword, as in forward\(x=array\)"):
        build(*TWINS).forward(noise(2, 4))


def test_a_stock_files_engine_is_no_cause_for_a_notice(caplog):
    net = build(inputs(x=(1, 2, 4, 4)), conv("c", "x", 2, "engine: CAFFE"))
    net.forward()
    assert not caplog.records and net.engines["c"] == "NUMBA"
