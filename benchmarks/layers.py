"""Layers outside the classifiers, forward plus backward on the GPU, beside eager PyTorch. Results are compared first.

    python benchmarks/layers.py [PATTERN ...] [--precisions fp32 bf16] [--check]

In fp32 both sides have Caffe's layout. In bf16 both are channels-last, as after a convolution. Inputs and gradients are
on the device already. PyTorch is timed eagerly and as one CUDA graph, which hides the host's time; ours includes it.
"""

import argparse
import fnmatch
from dataclasses import replace
from unittest import mock

import torch
import torch.nn.functional as F
from timing import as_graph, on_gpu

import caffelite
from caffelite.plan.select import Selector

MAPS = 16, 256, 64, 64
TOLERANCE = {"fp32": 1e-4, "bf16": 3e-2}


def interp(shape, size):
    text = f'type: "Interp" interp_param {{ height: {size} width: {size} }}'
    return f"Interp to {size}", [shape], text, lambda x: F.interpolate(x, size, mode="bilinear", align_corners=True)


def upsample(shape, scale):
    text = f'type: "Upsample" upsample_param {{ scale: {scale} }}'
    return f"Upsample by {scale}", [shape], text, lambda x: F.interpolate(x, scale_factor=scale)


def normalize(shape):
    text = 'type: "Normalize" norm_param { across_spatial: false channel_shared: false }'
    return "Normalize", [shape], text, lambda x, scale: F.normalize(x) * scale[:, None, None]


def mvn(shape):
    return "MVN", [shape], 'type: "MVN"', lambda x: F.instance_norm(x, eps=1e-12)


def logistic(shape):
    def peer(x, t):
        return F.binary_cross_entropy_with_logits(x, t.detach(), reduction="sum") / len(x)

    return "SigmoidCrossEntropyLoss", [shape, shape], 'type: "SigmoidCrossEntropyLoss"', peer


def deconvolution(shape, stride, groups):
    own = f"num_output: {shape[1]} group: {groups} kernel_size: {2 * stride} stride: {stride}"
    text, title = f'type: "Deconvolution" convolution_param {{ {own} }}', f"Deconvolution by {stride}, group {groups}"
    return title, [shape], text, lambda x, weights, bias: F.conv_transpose2d(x, weights, bias, stride, groups=groups)


CASES = [
    interp(MAPS, 256),
    interp((4, 21, 65, 65), 513),
    interp((8, 512, 6, 6), 60),
    upsample(MAPS, 2),
    upsample((8, 128, 26, 26), 2),
    normalize(MAPS),
    normalize((32, 512, 38, 38)),
    mvn(MAPS),
    mvn((4, 32, 255, 255)),
    logistic(MAPS),
    logistic((10, 1, 321, 481)),
    deconvolution((8, 21, 64, 64), 8, 21),
    deconvolution((1, 21, 70, 70), 8, 1),
    deconvolution((8, 256, 32, 32), 2, 256),
    deconvolution((10, 1, 40, 40), 16, 1),
    ("Axpy", [(*MAPS[:2], 1, 1), MAPS, MAPS], 'type: "Axpy"', lambda a, x, y: torch.addcmul(y, a, x)),
]


def ours(shapes, text, precision):
    """The layer's two passes on random values, as a call; and the net."""
    names = [f"x{at}" for at in range(len(shapes))]
    inputs = "".join(f'input: "{name}" input_shape {{ dim: {list(shape)} }}' for name, shape in zip(names, shapes))
    source = f'force_backward: true {inputs} layer {{ name: "op" bottom: {names} top: "y" {text} }}'
    net = caffelite.Net.from_string(source, caffelite.TRAIN, precision=precision)
    blobs = [*(net.blobs[name] for name in names), *net.params.get("op", ())]
    for array in *(blob.gpu_data for blob in blobs), net.blobs["y"].gpu_diff:
        on_device(array).copy_(torch.randn(array.shape, device="cuda").bfloat16())
    return lambda: (net.forward_pass(), net.backward_pass()), net, blobs


def on_device(array):
    return torch.from_dlpack(array)


def prepared(shapes, text, peer, precision):
    """Our call and PyTorch's two, warmed up, once their results agree."""

    def as_peer(array):
        tensor = on_device(array).clone()
        if precision == "fp32":
            return tensor
        return tensor.bfloat16().to(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor.bfloat16()

    def theirs(given, gradient):
        y = peer(*given)
        return y.detach(), *torch.autograd.grad(y, given, gradient, allow_unused=True)

    made = Selector._setting
    with mock.patch.object(Selector, "_setting", lambda *a: replace(made(*a), channels_last=precision != "fp32")):
        call, net, blobs = ours(shapes, text, precision)
        tensors, dy = [as_peer(blob.gpu_data).requires_grad_() for blob in blobs], as_peer(net.blobs["y"].gpu_diff)
        call()
        wanted = theirs([tensor.detach().float().requires_grad_() for tensor in tensors], dy.float())
        for got, want in zip([net.blobs["y"].gpu_data, *(blob.gpu_diff for blob in blobs)], wanted):
            error = 0 if want is None else float((on_device(got) - want).abs().max() / want.abs().max())
            assert error < TOLERANCE[precision], f"the results differ by {error:.2g}"
        del got
        for _ in range(3):
            call()
    return call, lambda: theirs(tensors, dy), as_graph(lambda: theirs(tensors, dy))[0]


def report(title, shape, precision, calls):
    own, eager, graphed = (1e3 * on_gpu(call, repeats=5) for call in calls)
    peers = (f"{name} {ms:6.3f} ({ms / own:5.2f} x)" for name, ms in (("eager", eager), ("graph", graphed)))
    print(f"{title:30} {' x '.join(map(str, shape)):20} {precision}  ours {own:5.3f} ms", *peers, sep="  ", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--precisions", nargs="+", default=list(TOLERANCE), choices=list(TOLERANCE))
    parser.add_argument("--check", action="store_true", help="only compare the results, which also fills the caches")
    options = parser.parse_args()
    for precision in options.precisions:
        for title, shapes, text, peer in CASES:
            if any(fnmatch.fnmatch(title, pattern) for pattern in options.patterns):
                calls = prepared(shapes, text, peer, precision)
                if not options.check:
                    report(title, shapes[-1], precision, calls)


caffelite.set_mode_gpu()
torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True
if __name__ == "__main__":
    main()
