"""Fusion and shared memory change nothing that a user can see."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import caffelite
from caffelite import TEST, TRAIN
from caffelite.devices import reuse
from caffelite.engines import ENGINES, operands

from .blocks import BLOCKS

# Through a dozen layers, whose BatchNorms cancel most of each gradient. fp16 holds the same kernels to more digits.
TOLERANCE = {"fp64": 1e-10, "fp32": 1e-4, "tf32": 0.1, "fp16": 0.1, "bf16": 0.7}


@pytest.fixture(autouse=True)
def share_small_blobs(monkeypatch):
    monkeypatch.setattr(reuse, "SMALLEST_ON_GPU", 1)
    monkeypatch.setattr(operands, "SMALLEST_BORROWED", 1)


def both_passes(net, phase):
    caffelite.set_random_seed(1)
    net.forward_pass()
    if phase == TRAIN:
        net.clear_param_diffs()
        net.backward_pass()


def assert_same(net, twin, tolerance, blobs=()):
    def compare(got, want, what, floor=0.0):
        """By the norm, since rounding may flip one ReLU, and with it one value of a gradient."""
        assert np.linalg.norm(got - want) <= tolerance * max(np.linalg.norm(want), floor), what

    for name in [*net.outputs, *blobs]:
        compare(net.blobs[name].data, twin.blobs[name].data, name)
    for name in blobs:
        compare(net.blobs[name].diff, twin.blobs[name].diff, f"{name} diff")
    for name, theirs in twin.params.items():
        for ours, expected in zip(net.params[name], theirs):
            compare(ours.data, expected.data, f"{name} values")
            compare(ours.diff, expected.diff, f"{name} gradient", floor=0.1)  # a bias before a BatchNorm has none


def runs(net):
    return sorted({tuple(node.name for node in fusion.parts.values()) for fusion in net.graph.fusions.values()})


def test_what_is_fused_depends_on_what_can_be_seen():
    residual, ending = ("c/norm", "c/scale"), ("second", "second/act")
    assert ("c", *residual, *ending) in runs(BLOCKS["basic"].net(TEST))
    assert {("c", *residual), ending} <= set(runs(BLOCKS["basic"].net(TEST, keep=None)))
    training = runs(BLOCKS["basic"].net(TRAIN))
    assert (*residual, *ending) in training and ("hidden", "hidden/act") in training
    assert ("b/norm", "b/scale", "first", "first/act", "first_first/act_0_split") in training
    assert residual in runs(BLOCKS["basic"].net(TRAIN, keep=None))
    assert not any("each/norm" in run for run in runs(BLOCKS["depthwise"].net(TRAIN, keep=None)))


@pytest.mark.parametrize("phase", [TRAIN, TEST])
def test_pointwise_layers_fuse_and_may_gate_their_input(dry_gpu, phase):
    swish, run = ("stem_stem/scale_0_split", "gate", "swish"), ("soft", "root", "log", "elu")
    net = BLOCKS["pointwise"].net(phase, precision="bf16")
    assert {swish, run, ("mix_mix_0_split", "up", "cap", "sixth", "hard")} <= set(runs(net))
    both_passes(net, phase)
    assert dry_gpu.launched.count("compose") == 3 * (1 + (phase == TRAIN)) and net.engines["swish"] == "FUSED"
    seen = runs(BLOCKS["pointwise"].net(phase, keep=None))
    assert swish not in seen and (run if phase == TEST else run[1:]) in seen


@pytest.mark.parametrize("keep", [(), None])
@pytest.mark.parametrize(
    ("mode", "precision"), [("cpu", "fp64"), ("cpu", "fp32"), *(("gpu", each) for each in TOLERANCE)], indirect=["mode"]
)
@pytest.mark.parametrize("phase", [TRAIN, TEST])
@pytest.mark.parametrize("name", BLOCKS)
def test_fused_blocks_match_numpy(mode, name, phase, precision, keep):
    net, twin = BLOCKS[name].net(phase, keep, precision=precision), BLOCKS[name].twin(phase)
    for seed in range(4):  # the last two are replays
        for each in net, twin:
            BLOCKS[name].feed(each, seed=seed)
            both_passes(each, phase)
    assert_same(net, twin, TOLERANCE[precision], [] if keep == () else net.blobs)


@pytest.mark.parametrize("name", BLOCKS)
def test_training_with_shared_memory_matches_numpy(mode, name):
    net, twin = BLOCKS[name].net(TRAIN, precision="fp64"), BLOCKS[name].twin(TRAIN)
    for each in net, twin:
        caffelite.set_random_seed(1)
        sgd = caffelite.SGD(each, 0.05, 0.9, 0.01)
        for step in range(8):
            BLOCKS[name].feed(each, (2 + step // 4 * 3, *BLOCKS[name].shape[1:]), step)
            sgd.step()
    assert_same(net, twin, 1e-9)
    with pytest.raises(caffelite.ModelError, match="needs a forward pass"):
        net.backward()
    for each in net, twin:
        both_passes(each, TRAIN)
    assert_same(net, twin, 1e-9)


@settings(max_examples=15)
@pytest.mark.parametrize("phase", [TRAIN, TEST])
@pytest.mark.parametrize("keep", [(), None])
@given(name=st.sampled_from(sorted(BLOCKS)), data=st.data())
def test_any_sequence_of_actions_on_fused_nets_matches_numpy(mode, phase, keep, name, data):
    check_actions(BLOCKS[name], phase, keep, "fp64", data)


@settings(max_examples=30)
@pytest.mark.parametrize("phase", [TRAIN, TEST])
@given(data=st.data())
def test_any_sequence_of_actions_on_parts_inside_their_wholes_matches_numpy(gpu, phase, data):
    check_actions(BLOCKS["joined"], phase, (), "fp32", data)


def check_actions(block, phase, keep, precision, data):
    net, twin, layers = (
        block.net(phase, keep, precision=precision),
        block.twin(phase),
        list(block.twin(phase).layer_dict),
    )
    shape = block.shape

    def switch():
        try:
            net.set_engine(data.draw(st.sampled_from(layers)), data.draw(st.sampled_from(["DEFAULT", *ENGINES])))
        except caffelite.EngineError as error:
            assert "cannot run it" in str(error)

    for seed in range(data.draw(st.integers(2, 5))):
        action = data.draw(st.sampled_from(["repeat", "reshape", "edit", "engine", "engine between", "cut"]))
        edited, cut = data.draw(st.sampled_from(list(net.params))), data.draw(st.integers(1, len(layers) - 1))
        cut = cut if action == "cut" and keep is None else 0
        if action == "reshape":
            shape = (data.draw(st.integers(2, 5)), shape[1], *data.draw(st.tuples(*[st.integers(5, 16)] * 2)))
        elif action == "engine":
            switch()
        for each in net, twin:
            if action == "edit":
                each.params[edited][0].data[...] *= -0.5
            for _ in range(3 if action == "repeat" else 1):
                block.feed(each, shape, seed)
                caffelite.set_random_seed(seed)
                each.forward_pass()
                if action == "engine between" and each is net:
                    switch()
                if phase == TRAIN:
                    each.clear_param_diffs()
                    each.backward_pass(end=layers[cut])
                    if cut:
                        each.backward_pass(start=layers[cut - 1])
        assert_same(net, twin, max(TOLERANCE[precision], 1e-9), [] if keep == () else net.blobs)


@given(st.lists(st.tuples(st.integers(1, 50), st.integers(0, 20), st.integers(0, 6)), min_size=1, max_size=30))
def test_blocks_that_live_together_never_overlap(blocks):
    sizes, starts, lengths = np.array(blocks).T
    offsets = reuse.pack(sizes, starts, starts + lengths)
    for moment in range(27):
        alive = sorted(
            (at, size) for at, size, start, length in zip(offsets, *zip(*blocks)) if 0 <= moment - start <= length
        )
        assert all(at + size <= following for (at, size), (following, _) in zip(alive, alive[1:]))  # noqa: RUF007
    assert offsets.min() == 0 and (offsets + sizes).max() <= sizes.sum()


def test_branches_overlap_and_wait_only_for_what_they_need(dry_gpu):
    net = BLOCKS["inception"].net(TEST, keep=None, precision="bf16")
    net.set_engine("lrn", "CAFFE")
    for _ in range(2):
        net.forward_pass()
    queued = {
        work.__self__.node.name: (number, lane, after) for number, (lane, after, work) in enumerate(dry_gpu.queued)
    }
    (pool, pool_lane, before_pool), (other, other_lane, _), (_, _, before_join) = map(
        queued.get, ["pool", "three", "all"]
    )
    assert pool_lane != other_lane and other not in before_pool and {pool, other} <= set(before_join)
