"""Left alone, `keep` fuses and shares memory, yet a script sees what it would if every blob were kept."""

import copy

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

import caffelite
from caffelite.devices import reuse

from ..nets import assert_close, build, conv, copy_params, dense, inputs, layer, noise

BODY = (
    conv("a", "x", 8),
    layer("scaled", "Scale", "a", "scaled", "scale_param { bias_term: true }"),
    layer("relu", "ReLU", "scaled", "scaled"),
    conv("b", "scaled", 8),
    layer("sum", "Eltwise", "scaled b", "sum"),
    conv("c", "x", 8),
    layer("both", "Concat", "sum c", "both"),
    conv("d", "both", 8),
    layer("pool", "Pooling", "d", "pool", "pooling_param { pool: AVE global_pooling: true }"),
    dense("scores", "pool", 3),
    layer("squash", "TanH", "scores", "scores"),
)
LAYERS = inputs(x=(2, 8, 4, 5)), *BODY


def deployed(*layers, **options):
    return build(*layers or LAYERS, phase=caffelite.TEST, force_backward=False, **options)


def keeping_all(net, *layers):
    twin = deployed(*layers, keep=list(net.blobs))
    copy_params(net, twin)
    return twin


def hides(net):
    return bool(net.graph.dropped)


seeds = st.integers(0, 1000)
blobs = st.sampled_from([name for name in deployed().blobs if "split" not in name])
learnt = st.sampled_from(["a", "scaled", "b", "d"])


class Scripts(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        net = deployed()
        self.nets, self.views = (net, keeping_all(net)), []
        self.forward(0)

    def each(self, act):
        return [act(net) for net in self.nets]

    @rule(seed=seeds)
    def forward(self, seed):
        assert_close(*self.each(lambda net: net.forward(x=noise(*net.blobs["x"].shape, seed=seed))["scores"]), 1e-4)

    @rule()
    def forward_again(self):
        assert_close(*self.each(lambda net: net.forward()["scores"]), 1e-4)

    @rule(start=st.sampled_from([None, "b"]), end=st.sampled_from([None, "sum", "d"]))
    def forward_a_part(self, start, end):
        if start:
            self.forward_again()  # so that the shapes fit
        got, want = self.each(lambda net: net.forward(start=start, end=end))
        for name in want:
            assert_close(got[name], want[name], 1e-4, name)

    @rule(name=blobs)
    def read(self, name):
        assert_close(*self.each(lambda net: net.blobs[name].data), 1e-4, name)

    @rule(name=st.sampled_from(["x", "scores", "b"]), seed=seeds)
    def write(self, name, seed):
        for net in self.nets:
            net.blobs[name].data[...] = noise(*net.blobs[name].shape, seed=seed)

    @rule(name=learnt, factor=st.sampled_from([-1, 0.5]))
    def edit_weights(self, name, factor):
        for net in self.nets:
            net.params[name][0].data[...] *= factor

    @rule(name=st.none() | learnt)
    def hold_a_view(self, name):
        self.views = self.each(lambda net: net.params[name][0].data if name else net.blobs["x"].data)

    @rule()
    def write_through_the_view(self):
        for view in self.views:
            view *= -1

    @rule(name=learnt, seed=seeds)
    def replace_weights(self, name, seed):
        for net in self.nets:
            blob = caffelite.Blob(net.params[name][0].shape)
            blob.data[...] = noise(*blob.shape, seed=seed) / 8
            net.params[name][0] = blob

    @rule(batch=st.integers(1, 3), seed=seeds)
    def resize(self, batch, seed):
        self.views = []
        self.each(lambda net: net.blobs["x"].reshape(batch, 8, 4, 5))
        self.write("x", seed)

    @rule(engine=st.sampled_from(["NUMPY", "DEFAULT"]))
    def switch_engine(self, engine):
        self.each(lambda net: net.set_engine("b", engine))

    @rule()
    def go_on_with_a_copy(self):
        self.nets, self.views = self.each(copy.deepcopy), []


def test_scripts_see_what_they_would_if_every_blob_were_kept(mode, monkeypatch):
    monkeypatch.setattr(reuse, "SMALLEST_ON_GPU", 1)
    run_state_machine_as_test(Scripts, settings=settings(max_examples=60, stateful_step_count=10))


def test_it_runs_as_a_net_that_keeps_nothing(mode):
    net, bare = deployed(), deployed(keep=())
    assert net.explain() == bare.explain() != keeping_all(net).explain()
    net.forward()
    assert [blob.shape for blob in net.blobs.values()] == [blob.shape for blob in bare.blobs.values()]
    assert "8" in repr(net.blobs["a"]) and net.explain() == bare.explain()


def test_a_blob_that_is_read_after_every_pass_is_the_only_one_kept(mode):
    net = deployed()
    twin = keeping_all(net)
    for seed in range(6):
        for each in net, twin:
            each.forward(x=noise(2, 8, 4, 5, seed=seed))
        assert_close(net.blobs["pool"].data, twin.blobs["pool"].data, 1e-4)
    assert net.explain() == deployed(keep=["pool"]).explain()


def test_a_script_that_keeps_finding_new_blobs_gets_them_all():
    net = deployed()
    for name in "a", "b", "c":
        net.forward()
        assert hides(net) and net.blobs[name].data.any()
    net.forward()
    assert not hides(net)


def test_weights_that_another_net_trains_do_not_change_the_last_pass(mode):
    net, learner = deployed(), build(*LAYERS, layer("loss", "Reduction", "scores", "loss", "loss_weight: 1"))
    twin = keeping_all(net)
    learner.share_with(net)
    for each in net, twin, learner:
        each.forward(x=noise(2, 8, 4, 5))
    caffelite.SGD(learner, 1).step()
    assert_close(net.blobs["d"].data, twin.blobs["d"].data, 1e-4)
    net.forward()
    assert not hides(net)


def test_layers_with_a_state_are_not_run_again():
    source = layer(
        "x", "DummyData", "", "x", 'dummy_data_param { shape { dim: [2, 8] } data_filler { type: "gaussian" } }'
    )
    net = deployed(source, layer("twice", "Power", "x", "twice", "power_param { scale: 2 }"), dense("y", "twice", 2))
    net.forward()
    x = net.blobs["x"].data.copy()
    assert hides(net)
    assert_close(net.blobs["twice"].data, 2 * x)
    assert np.array_equal(net.blobs["x"].data, x)


def test_refused_inputs_leave_the_last_pass_as_it_was():
    net = deployed()
    twin = keeping_all(net)
    for each in net, twin:
        each.forward(x=noise(2, 8, 4, 5))
        with pytest.raises(caffelite.ModelError):
            each.forward(x=noise(3, 8, 4, 5))
        each.blobs["x"].data[...] = 0
    assert_close(net.blobs["b"].data, twin.blobs["b"].data, 1e-4)


@pytest.mark.parametrize(
    "make",
    [
        lambda: deployed(deterministic=True),
        lambda: build(*LAYERS, phase=caffelite.TEST),
        lambda: deployed(LAYERS[0], layer("first", "TanH", "x", "x"), *BODY),
    ],
    ids=["deterministic", "backward", "input overwritten"],
)
def test_some_nets_keep_everything(make):
    net = make()
    net.forward()
    assert not hides(net)
