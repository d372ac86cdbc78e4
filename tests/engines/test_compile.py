"""Without a GPU: every kernel compiles with NVRTC, and is launched with the arguments that it declares."""

import re
from unittest.mock import MagicMock

import numpy as np
import pytest

import caffelite
from caffelite import ops
from caffelite.devices import libraries
from caffelite.devices.formats import BFLOAT16
from caffelite.engines import Registry
from caffelite.engines.cudnn.attention import AttentionKernel
from caffelite.engines.cudnn.packing import Packing
from caffelite.engines.operands import Operands, Workspace

from ..data.sets import read_one_image
from ..layers.attention_cases import core
from ..layers.cases import CASES, Case, scored
from ..nets import ROOT, build, conv, dense, inputs, layer
from ..plan.blocks import BLOCKS

pytest.importorskip("cuda.bindings.nvrtc", reason="needs the cuda12 or cuda13 extra, though no GPU")

MORE_REGIMES = [
    Case("Softmax", "strips", {"x": (1, 9000, 3)}),
    Case("Softmax", "columns", {"x": (1, 21, 2000)}),
    scored("SoftmaxWithLoss", "strips", (1, 9000, 3)),
    scored("SoftmaxWithLoss", "team", (2, 50257)),
]
CLUSTERS = [Case("Softmax", "rows", {"x": (2, 40000)}), Case("Softmax", "columns", {"x": (2, 1000, 40)})]


def launch_what_no_case_does(folder):
    for name in "basic", "depthwise", "joined", "pointwise":
        for phase in caffelite.TRAIN, caffelite.TEST:
            net = BLOCKS[name].net(phase, precision="bf16")
            net.forward_pass()
            net.backward_pass()
    next(case for case in CASES if case.kind == "DetectionOutput").net("fp32").forward()
    net = next(case for case in CASES if case.kind == "MultiBoxLoss").net("fp32")  # in fp64 it has no kernel
    net.forward()
    net.backward()
    inference = {"phase": caffelite.TEST, "force_backward": False, "precision": "bf16"}
    build(inputs(x=(1, 3, 96, 96)), conv("first", "x", 8), conv("next", "first", 8), **inference).forward_pass()
    build(inputs(x=(1, 2048)), dense("fc", "x", 8), **inference).forward_pass()
    build(inputs(x=(256, 257)), dense("fc", "x", 256), precision="bf16").forward_pass()
    net = build(inputs(x=(2, 8, 5, 5)), conv("c", "x", 8))
    net.forward_pass()
    net.backward_pass()
    (folder / "net").write_text(BLOCKS["basic"].text())
    (folder / "solver").write_text(f'net: "{folder / "net"}" base_lr: 1 lr_policy: "fixed" type: "Adam"')
    caffelite.get_solver(folder / "solver", precision="fp16").step(1)
    (folder / "solver").write_text(f'net: "{folder / "net"}" base_lr: 1 lr_policy: "fixed" larc: true')
    caffelite.get_solver(folder / "solver").step(1)
    (folder / "solver").write_text(f'net: "{folder / "net"}" base_lr: 1 lr_policy: "fixed" type: "AdamW"')
    caffelite.get_solver(folder / "solver").step(1)
    window = ops.Window((9, 9), (4, 4), (3, 3), (0, 0), (2, 2), (1, 1))
    packing, io, array = Packing(ops.Conv(1, 3, 8, 1, window), (2, 2), BFLOAT16), Operands(Workspace()), np.zeros(1)
    for launch in packing.images(io, array)[1], packing.weights(io, array)[1], packing.add_gradient(array, array):
        launch()


def launch_those_around_cudnns_attention(monkeypatch):
    monkeypatch.setattr(Registry.engines["CUDNN"], "kernels_for", lambda _: [AttentionKernel])
    monkeypatch.setattr(AttentionKernel, "_planned", lambda *_: (MagicMock(scalars={}), MagicMock()))
    shapes = {"q": (1, 4, 8), "k": (1, 4, 8), "v": (1, 4, 8), "mask": (1, 1, 4, 4)}
    net = core("masked", shapes, "heads: 1").net("bf16")
    net.set_engine("op", "CUDNN")
    net.forward()


def test_every_kernel_compiles_and_gets_its_arguments(dry_gpu, tmp_path, monkeypatch):
    dry_gpu.compiles = True
    for number, case in enumerate(CASES + MORE_REGIMES):
        for engine in "DEFAULT", "CAFFE":
            net = case.net(["bf16", "fp32", "fp16", "fp64"][number % 4])
            net.plan.prefer(engine)
            net.forward()
            net.backward()
    for case in CLUSTERS:
        case.net("fp32").forward()
    net = build(inputs(x=(2, 3), label=(2,)), dense("fc", "x", 4), layer("loss", "SoftmaxWithLoss", "fc label"))
    caffelite.SGD(net, 0.1).step()
    launch_what_no_case_does(tmp_path)
    value = net.blobs["x"]._value
    value.reshape((2, 3, 4))
    value.data.written(value.data.plain(gpu=True).with_channels_last(value.shape))
    value.data.peek()
    read_one_image(tmp_path)
    launch_those_around_cudnns_attention(monkeypatch)

    sources = "".join(path.read_text() for path in ROOT.glob("caffelite/**/*.cu*"))
    declared = set(re.findall(r"__global__\s+void\s+(?:__\w+__\(.*?\)\s+)*(\w+)", sources))
    assert declared == {name.rpartition("::")[2] for name in dry_gpu.launched}


def test_every_library_symbol_that_we_bind_resolves():
    for library, functions in (
        (libraries.cudnn(), libraries.CUDNN_FUNCTIONS),
        (libraries.cublas(), libraries.CUBLAS_FUNCTIONS),
        (libraries.cublaslt(), libraries.CUBLASLT_FUNCTIONS),
    ):
        assert all(getattr(library, name).argtypes == arguments for name, arguments in functions.items())
    assert libraries.cudnn_version().startswith("9.")
    assert libraries.cublas_version().startswith(("12.", "13."))


def test_a_failed_status_raises_and_descriptors_are_freed():
    library, destroyed = libraries.cudnn(), []

    def destroy(pointer):
        destroyed.append(library.cudnnDestroyTensorDescriptor(pointer))

    descriptor = libraries.Resource(library.cudnnCreateTensorDescriptor, destroy)
    with pytest.raises(caffelite.EngineError, match="cudnnSetTensor4dDescriptor failed: CUDNN_STATUS_BAD_PARAM"):
        library.cudnnSetTensor4dDescriptor(descriptor, 0, 0, 0, 1, 1, 1)
    del descriptor
    assert destroyed == [0]
