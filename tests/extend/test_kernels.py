"""Users' array layers, engines and kernels."""

import copy
import runpy
from dataclasses import dataclass

import numpy as np
import pytest

import caffelite
from caffelite import EngineError, ModelError
from caffelite.cli import main
from caffelite.devices import cuda
from caffelite.extend import ArrayLayer, Kernel, Op, Traits, Unsupported, register_engine, register_kernel

from ..nets import ROOT, assert_close, build, conv, copy_params, dense, inputs, layer, noise


@dataclass(frozen=True)
class Gain(Op):
    start: float = 2.0


class GainLayer(ArrayLayer):
    """As a user would write it, with no thought for which gradients are wanted."""

    traits = Traits(bottoms=(1, 1), tops=(1, 1), backward_reads="bottom")

    def setup(self, bottom, top):
        self.add_param((1,), default=self.settings.start)

    def reshape(self, bottom, top):
        top[0].reshape(bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data = self.xp.multiply(bottom[0].data, self.blobs[0].data)

    def backward(self, top, propagate_down, bottom):
        self.blobs[0].diff += (top[0].diff * bottom[0].data).sum()
        bottom[0].diff[...] = top[0].diff * self.blobs[0].data

    def op(self):
        return self.settings

    def flops(self, bottom, top):
        return 1000 * top[0].count

    def onnx(self, x):
        return 0.0 - -x * self.blobs[0].data


class Forward(Kernel):
    runs = 0

    def forward(self, io):
        x, gain = (io.read(value.data, self.plain) for value in (io.bottom[0], io.params[0]))
        y, room = io.write(io.top[0].data, self.plain), io.scratch(len(x), x.dtype.name)

        def launch():
            type(self).runs += 1
            room[...] = x * gain
            y[...] = room

        return [launch]


class Both(Forward):
    def backward(self, io):
        x, gain = (io.read(value.data, self.plain) for value in (io.bottom[0], io.params[0]))
        dy, of_gain = io.read(io.top[0].diff, self.plain), io.gradient(0, self.plain)
        dx = io.write(io.bottom[0].diff, self.plain)
        return [lambda: of_gain.__iadd__((dy * x).sum()), lambda: dx.__setitem__(..., dy * gain)]


@pytest.fixture(autouse=True)
def gain(registries_of_our_own):
    caffelite.register_layer("Gain", gain_param=Gain)(GainLayer)


def gained(settings="", **options):
    return build(inputs(x=(2, 3, 5, 5)), conv("c", "x", 8), layer("op", "Gain", "c", "y", settings), **options)


@pytest.mark.parametrize("settings", ["", "param { lr_mult: 0 }", "propagate_down: false"])
def test_an_array_layer_runs_on_either_device_whichever_gradients_are_wanted(mode, settings):
    net = gained(f"{settings} loss_weight: 1", precision="fp64", force_backward=False)
    assert net.engines["op"] == {"cpu": "NUMPY", "gpu": "CAFFE"}[mode]
    net.forward(x=noise(2, 3, 5, 5))
    net.backward()
    assert_close(net.params["op"][0].diff, [net.blobs["c"].data.sum() * ("lr_mult" not in settings)])
    assert_close(net.blobs["c"].diff, np.full((2, 8, 5, 5), 2.0 * ("propagate" not in settings)))


def test_its_flops_and_onnx_form_are_used(tmp_path):
    pytest.importorskip("onnxruntime")
    net = gained("gain_param { start: 3 }")
    assert " 400k " in net.summary()
    caffelite.export_onnx(net, tmp_path / "net.onnx")
    caffelite.register_layer("ReLU", gain_param=Gain)(type("Mine", (GainLayer,), {"onnx": ArrayLayer.onnx}))
    with pytest.raises(ModelError, match="no `onnx` method"):
        caffelite.export_onnx(build(inputs(x=(2, 3)), layer("op", "ReLU", "x", "y")), tmp_path / "net.onnx")


def test_a_layer_with_no_tops_still_runs(mode):
    seen = []
    caffelite.register_layer("Peek")(
        type("Peek", (ArrayLayer,), {"forward": lambda _, b, t: seen.append(b[0].data.sum())})
    )
    build(inputs(x=(3,)), layer("op", "Peek", "x")).forward(x=[1, 2, 3])
    assert seen == [6]


def test_wrong_traits_fail_loudly():
    caffelite.register_layer("Gain", gain_param=Gain)(
        type("Liar", (GainLayer,), {"traits": Traits(backward_reads="top")})
    )
    net = gained()
    net.forward()
    with pytest.raises(ModelError, match=r"'op'.*backward_reads"):
        net.backward()


def test_a_kernel_may_not_read_what_the_traits_disown():
    class Nosy(Both):
        def backward(self, io):
            io.read(io.top[0].data, self.plain)
            return super().backward(io)

    register_kernel("NUMBA", Gain)(Nosy)
    net = gained()
    net.forward()
    with pytest.raises(ModelError, match=r"'op'.*kernel reads.*backward_reads"):
        net.backward()


@pytest.mark.parametrize("fields", [{"backward_reads": "bottoms"}, {"tops": 1}])
def test_traits_that_mean_nothing_are_refused(fields):
    with pytest.raises(ValueError, match=f"{next(iter(fields))} is "):
        Traits(**fields)


def test_compare_writes_a_block_and_no_engine_of_a_users(tmp_path, monkeypatch):
    register_engine("MINE")
    register_kernel("MINE", Gain)(Both)
    monkeypatch.setattr("caffelite.checks.comparison._fastest", lambda trials, training: trials[-1].engine)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net").write_text(inputs(x=(2, 3)) + layer("op", "Gain", "x", "y", "gain_param { start: 3 }"))
    assert not main(["compare", "net", "--write", "fast"])
    assert caffelite.Net("fast").layers[1].settings == Gain(3) and "engine" not in (tmp_path / "fast").read_text()


@pytest.mark.parametrize("keep", [None, ()])
def test_an_engine_runs_its_kernel_by_default_or_by_name(mode, keep):
    early = gained(precision="fp64")
    early.forward()
    register_engine("MINE", gpu=mode == "gpu", before="CAFFE" if mode == "gpu" else "NUMBA")
    register_engine("SHY", gpu=mode == "gpu")
    for name in "MINE", "SHY":
        register_kernel(name, Gain)(Both)
    before = Both.runs
    assert caffelite.check_gradients(early, {"x": noise(2, 3, 5, 5)}) < 1e-6
    assert early.engines["op"] == "MINE" and Both.runs > before
    net = gained(precision="bf16", keep=keep)
    net.set_engine("op", "SHY")
    copy_params(early, net)
    for rows in 4, 1, 2:
        for each in early, net:
            each.blobs["x"].reshape(rows, 3, 5, 5)
            each.forward(x=noise(rows, 3, 5, 5))
        assert_close(net.blobs["y"].data, early.blobs["y"].data, 2e-2)
    assert copy.deepcopy(net).engines["op"] == "SHY" and "SHY" in net.explain()
    with pytest.raises(EngineError, match="SHY cannot run it: it has no kernel"):
        net.set_engine("c", "SHY")


def test_a_kernel_with_no_backward_pass_serves_only_nets_with_none():
    register_kernel("NUMBA", Gain)(Forward)
    assert gained(force_backward=False).engines["op"] == "NUMBA" and gained().engines["op"] == "NUMPY"
    with pytest.raises(EngineError, match="no backward pass"):
        gained().set_engine("op", "NUMBA")


def test_a_users_kernel_for_our_op_comes_first_but_never_gets_a_fused_run():
    layers, seen = (inputs(x=(2, 3)), dense("fc", "x", 4), layer("act", "ReLU", "fc", "fc")), []

    class Choosy(Kernel):
        def __init__(self, op, setting):
            seen.append(op.epilogue.activation)
            raise Unsupported("not today")

    register_kernel("NUMBA", type(build(*layers).graph.nodes[1].op()))(Choosy)
    assert build(*layers).engines["fc"] == build(*layers[:2]).engines["fc"] == "NUMBA" and seen == [None]


def test_mistakes_in_registering_are_named():
    for call, error, message in (
        (lambda: register_engine("NUMBA"), EngineError, "is taken"),
        (lambda: register_engine("MINE", before="NUMBER"), EngineError, "did you mean 'NUMBA'"),
        (lambda: register_kernel("MINE", Gain), EngineError, "no engine 'MINE'"),
        (lambda: register_kernel("NUMBA", Gain()), TypeError, "subclass of Op"),
        (lambda: register_kernel("NUMBA", Gain)(dict), TypeError, "extend.Kernel"),
    ):
        with pytest.raises(error, match=message):
            call()
    register_kernel("NUMBA", Gain)(type("Eager", (Both,), {"forward": lambda self, io: None}))
    with pytest.raises(ModelError, match=r"'op'.*Eager must return a list of launches"):
        gained().forward()


def test_the_example_trains_inside_one_cuda_graph(gpu, monkeypatch):
    example, captures, capture = runpy.run_path(str(ROOT / "examples/own_cuda_kernel.py")), [], cuda.capture
    net, x = caffelite.Net.from_string(example["NET"], caffelite.TRAIN, deterministic=True), noise(64, 8)
    before, sgd = float(net.forward(x=x, label=x[:, 0] > x[:, 1])["loss"]), caffelite.SGD(net, 0.1, 0.9)
    monkeypatch.setattr(cuda, "capture", lambda work: captures.append(work) or capture(work))
    for _ in range(2):
        sgd.step()
    monkeypatch.setattr(caffelite.plan.program.Step, "run", None)  # from here on, only the graph can do any work
    for _ in range(100):
        sgd.step()
    assert len(captures) == 1 and net.engines["shrink"] == "MINE" and sgd.loss < before / 5


def test_the_graph_can_be_read():
    net = caffelite.Net.from_string('name: "n"' + inputs(x=(2, 3)) + dense("fc", "x", 4), precision="tf32")
    net.name = "a script's own"
    graph, (_, node) = net.graph, net.graph.nodes
    assert (graph.name, graph.phase, graph.precision) == ("n", caffelite.TEST, "tf32")
    assert (node.name, node.type, node.precision, node.layer) == ("fc", "InnerProduct", "tf32", net.layers[1])
    assert [value.shape for value in node.bottom + node.top + node.params] == [(2, 3), (2, 4), (4, 3), (4,)]


def chained(precision, **options):
    layers = conv("a", "x", 8), layer("act", "ReLU", "a", "a"), conv("b", "a", 8), conv("c", "a", 8)
    joined = layer("cat", "Concat", "b c", "cat"), dense("fc", "cat", 5, "loss_weight: 1")
    return build(inputs(x=(2, 8, 6, 6)), *layers, *joined, precision=precision, **options)


def test_a_layers_precision_shows_in_its_kernel_and_ends_its_fusion(dry_gpu):
    net = build(inputs(x=(2, 8)), dense("a", "x", 8), layer("act", "ReLU", "a", "a"), precision="bf16", keep=())
    assert "fused with a" in net.explain()
    net.set_precision("a", "fp32")
    net.forward()
    net.backward()
    lines = {line.split()[0]: line for line in copy.deepcopy(net).explain().splitlines()}
    assert " float32" in lines["a"] and "bfloat16" in lines["act"]
    for name, precision, message in ("a", "fp64", "all of a net's layers"), ("a", "int8", "must be one of"):
        with pytest.raises(ModelError, match=message):
            net.set_precision(name, precision)


@pytest.mark.parametrize("keep", [None, ()])
@pytest.mark.parametrize(
    ("precision", "own", "names", "tolerance"),
    [
        ("bf16", "fp32", "a act b c cat fc", 1e-2),  # the automatic Split stays narrow
        ("bf16", "fp32", "b fc", 5e-2),
        ("bf16", "fp16", "act cat", 5e-2),
        ("fp32", "fp16", "a act fc", 1e-2),
        ("fp32", "bf16", "c", 3e-2),
    ],
)
def test_mixed_precisions_train_alike(gpu, keep, precision, own, names, tolerance):
    net, exact = chained(precision, keep=keep), chained("fp64")
    copy_params(net, exact)
    start = {name: blobs[0].data.copy() for name, blobs in net.params.items()}
    for name in names.split():
        net.set_precision(name, own)
    for each in net, exact:
        each.blobs["x"].data[...], sgd = noise(2, 8, 6, 6), caffelite.SGD(each, 1e-3)
        for _ in range(4):
            sgd.step()
    for name, weights in start.items():
        assert_close(net.params[name][0].data - weights, exact.params[name][0].data - weights, 4 * tolerance, name)
