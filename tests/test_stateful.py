"""Random scripts against a simple model of Caffe: blobs that are plain arrays, shared by reference."""

import copy
import pickle
import signal
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import caffelite

from .nets import assert_close, build, dense, inputs, layer, noise

RATE, WIDTH = 0.01, 3
seeds = st.integers(0, 1000)
weights = st.sampled_from(["a", "b"])


class Halve(caffelite.Layer):
    """In place, and written for Caffe: it only ever touches its bottom's data and its top's diff."""

    interrupts = 0

    def forward(self, bottom, top):
        bottom[0].data[...] /= 2

    def backward(self, top, propagate_down, bottom):
        top[0].diff[...] /= 2
        if self.interrupts:
            self.interrupts = 0
            signal.raise_signal(signal.SIGINT)


class LateGain(caffelite.Layer):
    """Its gain comes in `reshape`, and its count of passes in `forward`."""

    def reshape(self, bottom, top):
        if not self.blobs:
            self.blobs.add_blob(bottom[0].shape[1])
            self.blobs[0].data[...] = 1
        top[0].reshape(bottom[0].shape)

    def forward(self, bottom, top):
        if len(self.blobs) == 1:
            self.blobs.add_blob(1)
        self.blobs[1].data[...] += 1
        top[0].data[...] = bottom[0].data * self.blobs[0].data

    def backward(self, top, propagate_down, bottom):
        self.blobs[0].diff[...] += (top[0].diff * bottom[0].data).sum(0)
        bottom[0].diff[...] = top[0].diff * self.blobs[0].data


def python(kind, bottom, top):
    return layer(kind, "Python", bottom, top, f'python_param {{ module: "{__name__}" layer: "{kind}" }}')


LAYERS = (
    inputs(x=(2, WIDTH)),
    dense("a", "x", WIDTH),
    layer("squash", "TanH", "a", "a"),
    python("Halve", "a", "a"),
    python("LateGain", "a", "h"),
    dense("b", "h", WIDTH),
    layer("loss", "Reduction", "b", "loss", "loss_weight: 1"),
)


class Scripts(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.use(build(*LAYERS))
        self.model = {name: [blob.data.astype(float) for blob in blobs] for name, blobs in self.net.params.items()}
        self.x, self.passes, self.abandoned = np.zeros((2, WIDTH)), 0, []

    def use(self, net):
        self.net, self.sgd, self.views = net, caffelite.SGD(net, RATE), []

    def expected(self):
        """The loss, the input's gradient, and each parameter with its gradient."""
        (wa, ba), (gain,), (wb, bb) = self.model.values()
        squashed = np.tanh(self.x @ wa.T + ba)
        h, ones = squashed / 2 * gain, np.ones_like(self.x)
        da = ones @ wb * gain / 2 * (1 - squashed**2)
        gradients = da.T @ self.x, da.sum(0), (ones @ wb * squashed / 2).sum(0), ones.T @ h, ones.sum(0)
        self.passes += 1
        return (h @ wb.T + bb).sum(), da @ wa, zip((wa, ba, gain, wb, bb), gradients)

    @rule(rows=st.integers(1, 5), seed=seeds)
    def feed(self, rows, seed):
        self.x = noise(rows, WIDTH, seed=seed)
        self.net.blobs["x"].reshape(self.x.shape)
        self.net.blobs["x"].data[...] = self.x

    @rule()
    def both_passes(self):
        loss, gradient, _ = self.expected()
        assert_close(self.net.forward()["loss"], loss, 1e-4, scale=1)
        assert_close(self.net.backward()["x"], gradient, 1e-4, scale=1)

    @rule(interrupted=st.booleans())
    def train(self, interrupted):
        for array, gradient in self.expected()[2]:
            array -= RATE * gradient
        self.net.layer_dict["Halve"].interrupts = int(interrupted)
        if interrupted:
            with pytest.raises(KeyboardInterrupt):
                self.sgd.step()
        else:
            self.sgd.step()

    @rule(target_=weights, source=weights, at=st.integers(0, 1))
    def assign_a_neighbour(self, target_, source, at):
        self.net.params[target_][at], self.model[target_][at] = self.net.params[source][at], self.model[source][at]

    @rule(name=weights, seed=seeds)
    def assign_a_new_blob(self, name, seed):
        blob = self.net.params[name][0] = caffelite.Blob((WIDTH, WIDTH))
        blob.data[...] = self.model[name][0] = noise(WIDTH, WIDTH, seed=seed).astype(float)

    @rule(name=weights)
    def hold_a_view(self, name):
        self.views.append((self.net.params[name][0].data, self.model[name][0]))

    @rule(seed=seeds)
    def write_through_held_views(self, seed):
        for view, array in self.views:
            view[...] = array[...] = noise(WIDTH, WIDTH, seed=seed)

    @rule(shape=st.sampled_from([(2, WIDTH + 1), (2**37, WIDTH + 1), (0, 0)]))
    def refused_reshape(self, shape):
        self.net.blobs["x"].reshape(shape)
        with pytest.raises(caffelite.CaffeliteError):
            self.net.forward()
        self.feed(len(self.x), 0)

    @rule(pickled=st.booleans())
    def go_on_with_a_copy(self, pickled):
        self.abandoned = [(blobs[0], blobs[0].data.copy()) for blobs in self.net.params.values()]
        self.use(pickle.loads(pickle.dumps(self.net)) if pickled else copy.deepcopy(self.net))

    @rule(name=weights, engine=st.sampled_from(["NUMPY", "NUMBA", "DEFAULT"]))
    def switch_engine(self, name, engine):
        self.net.set_engine(name, engine)

    @rule()
    def save(self):
        with tempfile.TemporaryDirectory() as folder:
            self.net.save(path := Path(folder, "weights"))
            saved = caffelite.proto.caffe_pb2.NetParameter.FromString(path.read_bytes())
        want = [*self.model["a"], *self.model["LateGain"], *[[self.passes]] * bool(self.passes), *self.model["b"]]
        found = [number for entry in saved.layer for blob in entry.blobs for number in blob.data]
        assert_close(found, np.concatenate([np.ravel(array) for array in want]), 1e-4)

    @invariant()
    def parameters_agree(self):
        for name, arrays in self.model.items():
            for blob, array in zip(self.net.params[name], arrays):
                assert_close(blob.data, array, 1e-4, name, scale=1)
        assert all(np.array_equal(blob.data, array) for blob, array in self.abandoned)


def test_scripts_get_what_caffe_would_give(mode):
    run_state_machine_as_test(Scripts, settings=settings(max_examples=40, stateful_step_count=25))
