import importlib
import logging
import sys

import numpy as np
import pytest

import caffelite
from caffelite import ModelError

from ..nets import assert_close, build, dense, inputs, layer, noise

MODULE = """
import numpy as np
import caffelite

calls = []

class Gain(caffelite.Layer):
    def setup(self, bottom, top):
        self.seen = self.param_str, self.param_str_, self.phase
        self.blobs.add_blob(1)
        self.blobs[0].data[...] = float(self.param_str or 1)
    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].data.shape)
    def forward(self, bottom, top):
        top[0].data[...] = self.blobs[0].data * bottom[0].data
    def backward(self, top, propagate_down, bottom):
        self.blobs[0].diff[...] += (top[0].diff * bottom[0].data).sum()
        bottom[0].diff[...] = self.blobs[0].data * top[0].diff

class TakesParam(Gain):
    def __init__(self, param):
        super().__init__(param)
        self.given = param.name

class TakesNothing(Gain):
    def __init__(self):
        self.given = None

class PositiveRows(caffelite.Layer):
    def reshape(self, bottom, top):
        top[0].reshape(1, bottom[0].shape[1])  # as Faster R-CNN's layers do before they know
    def forward(self, bottom, top):
        self.rows = bottom[0].data[:, 0] > 0
        top[0].reshape(self.rows.sum(), bottom[0].shape[1])
        top[0].data[...] = bottom[0].data[self.rows]
    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = 0
        bottom[0].diff[self.rows] = top[0].diff

class Energy(caffelite.Layer):
    def reshape(self, bottom, top):
        top[0].reshape(1)
    def forward(self, bottom, top):
        top[0].data[...] = (bottom[0].data ** 2).sum() / 2
    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = top[0].diff * bottom[0].data

class Looks(caffelite.Layer):
    def forward(self, bottom, top):
        self.one_blob = np.shares_memory(bottom[0].data, top[0].data)
    def backward(self, top, propagate_down, bottom):
        pass

class Exp(caffelite.Layer):
    def forward(self, bottom, top):
        top[0].data[...] = bottom[0].data / 2
        bottom[0].data[...] = np.exp(2 * bottom[0].data)
    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] *= bottom[0].data

class Doubles(caffelite.Layer):
    def forward(self, bottom, top):
        bottom[0].data[...] *= 2
    def backward(self, top, propagate_down, bottom):
        top[0].diff[...] *= 2

class Fails(caffelite.Layer):
    def setup(self, bottom, top):
        raise KeyError("mine")

class Stranger:
    def __init__(self, *_):
        calls.append(self)

def function(*_):
    calls.append(None)
"""


@pytest.fixture(autouse=True)
def modules(tmp_path, monkeypatch):
    (tmp_path / "zoo").mkdir()
    (tmp_path / "zoo/mine.py").write_text(MODULE)
    (tmp_path / "zoo/needy.py").write_text("import a_package_that_is_not_there")
    (tmp_path / "zoo/old.py").write_text("raise ModuleNotFoundError(name='caffe')")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name in "zoo", "zoo.mine":
        sys.modules.pop(name, None)


def python(kind, bottoms="x", tops="y", param_str="", module="zoo.mine", more=""):
    own = f'python_param {{ module: "{module}" layer: "{kind}" param_str: "{param_str}" }} {more}'
    return layer("op", "Python", bottoms, tops, own)


@pytest.mark.parametrize(("kind", "given"), [("Gain", "unset"), ("TakesParam", "op"), ("TakesNothing", None)])
def test_the_instance_has_its_settings_before_setup(kind, given):
    made = build(inputs(x=(2, 3)), python(kind, param_str="2.5"), phase=caffelite.TEST).layers[1]
    assert type(made).__name__ == kind and made.type == "Python"
    assert made.seen == ("2.5", "2.5", caffelite.TEST) and getattr(made, "given", "unset") == given


def test_parameters_learn_and_are_saved(mode, tmp_path):
    layers = inputs(x=(2, 3)), python("Gain", param_str="3"), layer("sum", "Reduction", "y", "loss", "loss_weight: 1")
    net, x = build(*layers), noise(2, 3)
    net.blobs["x"].data[...] = x
    caffelite.SGD(net, learning_rate=0.5).step()
    net.save(tmp_path / "weights")
    assert_close(build(*layers, weights=tmp_path / "weights").params["op"][0].data, [3 - 0.5 * x.sum()])


@pytest.mark.parametrize("weight", [0, 0.5])
def test_a_loss_needs_its_weight(mode, weight):
    loss = python("Energy", "fc", more=f"loss_weight: {weight}")
    net, x = build(inputs(x=(4, 3)), dense("fc", "x", 2), loss, force_backward=False), noise(4, 3)
    net.forward(x=x)
    net.backward()
    assert_close(net.params["fc"][0].diff, weight * net.blobs["fc"].data.T @ x)


def test_tops_reshaped_in_forward_keep_their_shape_for_backward(mode):
    net = build(inputs(x=(6, 3)), python("PositiveRows"), layer("act", "TanH", "y", "z"))
    for seed in range(4):
        x = noise(6, 3, seed=seed) - 9 * (seed == 2)
        rows = x[:, :1] > 0
        assert_close(net.forward(x=x)["z"], np.tanh(x[rows[:, 0]]))
        net.blobs["z"].diff[...] = 1
        assert_close(net.backward()["x"], rows * (1 - np.tanh(x) ** 2))


@pytest.mark.parametrize(
    ("module", "kind", "message"),
    [
        ("zoo.absent", "Gain", "'zoo.absent' was not found; add its folder to PYTHONPATH"),
        ("absent.mine", "Gain", "'absent.mine' was not found"),
        ("zoo.old", "Gain", "install_as_caffe"),
        ("zoo.mine", "Gane", "has no 'Gane'; did you mean 'Gain'"),
        ("zoo/mine.py", "Gain", "needs a module's name"),
        (".mine", "Gain", "needs a module's name"),
        ("zoo.mine", "", "needs a module's name and a layer"),
    ],
)
def test_a_failed_lookup_says_why(module, kind, message):
    with pytest.raises(ModelError, match=rf":3: layer 'op' \(Python\): .*{message}"):
        build(inputs(x=(1,)), python(kind, module=module))


@pytest.mark.parametrize("kind", ["Stranger", "function", "calls"])
def test_only_subclasses_of_layer_are_called(kind):
    with pytest.raises(ModelError, match=r"not a subclass of caffelite\.Layer"):
        build(inputs(x=(1,)), python(kind))
    assert sys.modules["zoo.mine"].calls == []


@pytest.mark.parametrize("spelling", ["Python", "python"])
def test_a_refused_module_is_not_imported(spelling):
    with pytest.raises(ModelError, match=r"'zoo\.mine', and Python layers are not allowed"):
        build(inputs(x=(1,)), python("Gain").replace('"Python"', f'"{spelling}"'), allow_python=False)
    assert "zoo" not in sys.modules


@pytest.mark.parametrize(("module", "error"), [("zoo.mine", KeyError), ("zoo.needy", ModuleNotFoundError)])
def test_the_users_exceptions_keep_their_type_and_name_the_layer(module, error):
    with pytest.raises(error) as caught:
        build(inputs(x=(1,)), python("Fails", module=module))
    assert caught.value.__notes__ == ["in <string>:3: layer 'op' (Python)"]


def test_faster_rcnns_proposal_layer_has_a_stand_in(mode, caplog):
    proposal = python("ProposalLayer", "scores offsets info", "rois", "'feat_stride': 16", "rpn.proposal_layer")
    with caplog.at_level(logging.WARNING, "caffelite"):
        net = build(inputs(scores=(1, 18, 4, 4), offsets=(1, 36, 4, 4), info=(1, 3)), proposal, phase=caffelite.TEST)
    assert len(caplog.records) == 1 and "rpn.proposal_layer was not found" in caplog.text
    net.blobs["info"].data[...] = 150, 150, 1
    rois = net.forward()["rois"]
    assert len(rois) > 1 and rois.shape[1] == 5 and rois.min() == 0 and rois.max() == 149


@pytest.mark.parametrize("side_branch", [False, True])
@pytest.mark.parametrize(
    ("kind", "registered", "value", "slope"),
    [
        *[("Looks", registered, lambda h: h, np.ones_like) for registered in (False, True)],
        *[("Doubles", registered, lambda h: 2 * h, lambda h: 2) for registered in (False, True)],
        ("Exp", False, np.exp, np.exp),
    ],
)
def test_in_place_a_layer_may_write_either_side_or_neither(mode, caplog, kind, registered, value, slope, side_branch):
    caffelite.register_layer("InPlace")(getattr(importlib.import_module("zoo.mine"), kind))
    own = layer("op", "InPlace", "h", "h") if registered else python(kind, "h", "h")
    beside = layer("side", "Power", "h", "side") * side_branch
    net, x = build(inputs(x=(2, 3)), layer("act", "TanH", "x", "h"), beside, own), noise(2, 3)
    for _ in range(3):
        assert_close(net.forward(x=x)["h"], value(np.tanh(x)))
        net.blobs["h"].diff[...] = 3
        assert_close(net.backward()["x"], 3 * slope(np.tanh(x)) * (1 - np.tanh(x) ** 2))
    assert getattr(net.layer_dict["op"], "one_blob", not registered) != registered
    assert caplog.text.count("is its output") == (kind == "Exp")


def test_the_phase_is_a_number_that_prints_as_a_name():
    phase = build(inputs(x=(1,)), python("Gain"), phase=caffelite.TEST).layers[1].phase
    assert (phase, {1: "found"}[phase], str(phase), f"{phase} {phase:d}") == (1, "found", "TEST", "TEST 1")
