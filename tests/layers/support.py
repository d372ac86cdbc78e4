"""Which engines run which cases. An engine that refuses a case, or falls back to plain maths, must be expected to."""

from fnmatch import fnmatchcase
from typing import NamedTuple
from unittest import mock

import pytest

import caffelite
from caffelite import ops
from caffelite.devices.formats import PRECISIONS
from caffelite.engines import ENGINES, Registry
from caffelite.engines.kernel import has_matrix_units
from caffelite.plan.plain import PlainKernel

CPU_PRECISIONS = "fp64", "fp32"


class Refusal(NamedTuple):
    """The engine has a kernel for these cases' op, which declines them."""

    engine: str
    reason: str  # a part of the message
    cases: str  # patterns for their names
    precisions: tuple = tuple(PRECISIONS)
    but: str = ""

    def covers(self, case, engine, precision):
        def among(patterns):
            return any(fnmatchcase(str(case), pattern) for pattern in patterns.split())

        return engine == self.engine and precision in self.precisions and among(self.cases) and not among(self.but)


_NOT_FP32 = "fp64", "tf32", "fp16", "bf16"
_NO_METHOD = "no kernel for this layer with these settings"

REFUSALS = [
    Refusal("NUMBA", "is for float32", "*", ("fp64",), but="*Softmax* NLLLoss-* KLDivLoss-*"),
    Refusal("NUMBA", "is for inference", "Scale-two-* Bias-* Axpy-* MVN-* Normalize-* Crop* Tile-* Transpose-*"),
    Refusal("NUMBA", "is for inference", "Reverse-* Reorg-* Reshape-pixel-shuffle"),
    Refusal("CAFFE", "is for float32", "MultiBoxLoss-centres DetectionOutput-*", ("fp64",)),
    # CAFFE convolves by a 1 x 1 product, depthwise, or by Winograd's 3 x 3 transform in fp32.
    Refusal("CAFFE", _NO_METHOD, "Convolution-3x3 Convolution-dense", _NOT_FP32),
    Refusal("CAFFE", _NO_METHOD, "Convolution-unpadded Convolution-many-tiles", _NOT_FP32),
    Refusal("CAFFE", _NO_METHOD, "Convolution-in-place Convolution-axis-2 Convolution-grey"),  # too few channels
    Refusal("CAFFE", _NO_METHOD, "Convolution-strided Convolution-stem Convolution-wide-stride"),
    Refusal("CAFFE", _NO_METHOD, "Convolution-1d Convolution-3d Convolution-two-bottoms"),
    Refusal("CAFFE", _NO_METHOD, "Convolution-dilated-groups Convolution-halves DepthwiseConvolution-doubling"),
    Refusal("CAFFE", _NO_METHOD, "Deconvolution-dilated-groups Deconvolution-1d"),
    Refusal("CUDNN", "only the plain ReLU, TanH and Sigmoid", "ReLU-leaky-in-place ReLU6-*"),
    Refusal("CUDNN", "its MAX gradient needs blobs", "Pooling-max* Pooling-ceil-mode"),
    Refusal("CUDNN", "a window that hangs over the padding", "Pooling-average-overhang"),
    Refusal("CUDNN", "a window lies outside the image", "Pooling-average-gaps"),
    Refusal("CUDNN", "is for bf16 and fp16", "ScaledDot*", ("fp64", "fp32", "tf32")),
    Refusal("CUDNN", "to be a multiple of 8", "ScaledDot*", but="*-aligned *-causal-masked"),
    Refusal("CUDNN", "its LRN takes no bfloat16", "LRN-*", ("bf16",)),
]


def has_kernel(case, engine):
    return bool(Registry.engines[engine].kernels_for(case.op_type))


def has_plain_maths(case, engine):
    record = Registry.engines[engine]
    return record.plain and not (record.gpu and case.node.cuts_pass and case.node.traits.placement != "either")


def expected_refusal(case, engine, precision):
    reasons = (each.reason for each in REFUSALS if each.covers(case, engine, precision))
    return next(reasons, None) if has_kernel(case, engine) else None


def triples(cases, engines=ENGINES, precisions=PRECISIONS):
    return [
        (case, engine, precision)
        for case in cases
        for engine in engines
        for precision in precisions
        if Registry.engines[engine].gpu or precision in CPU_PRECISIONS
    ]


def is_runnable(case, engine, precision):
    takes_it = has_kernel(case, engine) and not expected_refusal(case, engine, precision)
    return takes_it or has_plain_maths(case, engine)


def parametrize(chosen):
    """The `engine` fixture turns the GPU on, or skips where there is none."""
    return pytest.mark.parametrize(("case", "engine", "precision"), chosen, indirect=["engine"], ids=str)


def each_runnable(cases, engines=ENGINES, precisions=PRECISIONS):
    return parametrize([triple for triple in triples(cases, engines, precisions) if is_runnable(*triple)])


def _skip_what_this_machine_lacks(case, engine, precision):
    record = Registry.engines[engine]
    if reason := record.why_absent():
        pytest.skip(reason)
    needs_units = engine == "CUDNN" or case.op_type in (
        ops.Conv,
        ops.Gemm,
        ops.ProjectedLoss,
        ops.Recurrent,
        ops.Attention,
    )
    if record.gpu and needs_units and not has_matrix_units(PRECISIONS[precision]):
        pytest.skip("this GPU has no bfloat16 matrix units")


def net_on(case, engine, precision):
    """The case's net, with its layer on the engine's kernel. Plain maths stands in only where that is expected."""
    _skip_what_this_machine_lacks(case, engine, precision)
    net = case.net(precision)
    net.set_engine("op", engine)
    choice = net.plan.choices()[net.graph.nodes[-1]]
    is_plain = choice.kernel is None or isinstance(choice.kernel, PlainKernel)
    wants_plain = not has_kernel(case, engine) or bool(expected_refusal(case, engine, precision))
    assert (choice.engine, is_plain) == (engine, wants_plain), f"{case} in {precision}: see REFUSALS"
    return net


def assert_refused(case, engine, precision):
    _skip_what_this_machine_lacks(case, engine, precision)
    net = case.net(precision)
    # With no plain maths to fall back on, the engine gives its kernel's reason.
    with mock.patch.object(Registry.engines[engine], "plain", False), pytest.raises(caffelite.EngineError) as caught:
        net.set_engine("op", engine)
    assert expected_refusal(case, engine, precision) in str(caught.value)
