"""Small nets with every kind of run that the plan fuses."""

from typing import NamedTuple

import numpy as np

import caffelite

from ..nets import dense, inputs, layer, noise, on_numpy


def convolve(name, bottom, outputs, settings="kernel_size: 1", kind="Convolution"):
    return layer(name, kind, bottom, name, f"convolution_param {{ num_output: {outputs} {settings} }}")


def normalise(blob, top=None, activation="ReLU"):
    top = top or blob
    layers = layer(f"{blob}/norm", "BatchNorm", blob, top)
    layers += layer(f"{blob}/scale", "Scale", top, top, "scale_param { bias_term: true }")
    return layers + (layer(f"{blob}/act", activation, top, top) if activation else "")


def rectify(blob, settings=""):
    return layer(f"{blob}/act", "ReLU", blob, blob, settings)


def add(name, first, second):
    return layer(name, "Eltwise", f"{first} {second}", name) + rectify(name)


def excite(blob, product):
    mean = layer(f"{blob}/mean", "Pooling", blob, f"{blob}/mean", "pooling_param { pool: AVE global_pooling: true }")
    return mean + product + layer(f"{blob}/gate", "Sigmoid", f"{blob}/up", f"{blob}/up")


class Block(NamedTuple):
    shape: tuple
    layers: list
    last: str

    def text(self):
        end = layer("mean", "Pooling", self.last, "mean", "pooling_param { pool: AVE global_pooling: true }")
        end += dense("hidden", "mean", 16) + rectify("hidden") + dense("scores", "hidden", 5)
        end += layer("loss", "SoftmaxWithLoss", "scores label", "loss", "include { phase: TRAIN }")
        return inputs(x=self.shape, label=self.shape[:1]) + "".join(self.layers) + end

    def net(self, phase, keep=(), **options):
        """A TEST net is frozen, so that it has no backward pass."""
        net = caffelite.Net.from_string(self.text(), phase, keep=keep, **options)
        for seed, (name, blobs) in enumerate(net.params.items()):
            for at, blob in enumerate(blobs):
                values = noise(*blob.shape, seed=10 * seed + at)
                if net.layer_dict[name].type in ("BatchNorm", "Scale") and at != (name.endswith("scale")):
                    values = np.abs(values) / 4 + 0.75
                blob.data[...] = values / 2 ** np.ceil(np.log2(np.prod(blob.shape[1:])) / 2)
        self.feed(net)
        return net

    def twin(self, phase):
        return on_numpy(self.net(phase, keep=None, precision="fp64"))

    def feed(self, net, shape=None, seed=0):
        shape = shape or self.shape
        for name, values in ("x", noise(*shape, seed=seed)), ("label", np.arange(shape[0]) % 5):
            net.blobs[name].reshape(values.shape)
            net.blobs[name].data[...] = values


FROZEN = "param { lr_mult: 0 } param { lr_mult: 0 }"
PRODUCT = "eltwise_param { operation: PROD }"
PADDED = "kernel_size: 3 pad: 1"
BLOCKS = {
    "basic": Block(
        (4, 3, 13, 11),
        [
            convolve("stem", "x", 16, "kernel_size: 5 stride: 2 pad: 2") + normalise("stem"),
            convolve("side", "stem", 24, "kernel_size: 1 bias_term: false") + normalise("side", activation=None),
            convolve("a", "stem", 8) + normalise("a"),
            convolve("b", "a", 24, PADDED) + normalise("b", activation=None) + add("first", "side", "b"),
            convolve("c", "first", 24) + normalise("c", activation=None) + add("second", "first", "c"),
        ],
        "second",
    ),
    "depthwise": Block(
        (3, 8, 15, 9),
        [
            convolve("wide", "x", 24) + normalise("wide", "wide/out", "ReLU6"),
            convolve("each", "wide/out", 24, f"{PADDED} group: 24") + normalise("each", "each/out"),
            convolve("half", "each/out", 24, f"{PADDED} group: 24 stride: 2") + normalise("half", activation="PReLU"),
            convolve("large", "half", 24, "kernel_size: 5 pad: 2 group: 24") + add("sum", "large", "half"),
        ],
        "sum",
    ),
    "inception": Block(
        (2, 3, 12, 12),
        [
            convolve("stem", "x", 16, PADDED) + rectify("stem"),
            layer("lrn", "LRN", "stem", "lrn")
            + layer("drop", "Dropout", "lrn", "lrn", "dropout_param { dropout_ratio: 0.25 }"),
            convolve("one", "lrn", 8) + rectify("one", "relu_param { negative_slope: 0.25 }"),
            convolve("three", "lrn", 16, f"{PADDED} group: 2") + rectify("three"),
            layer("pool", "Pooling", "lrn", "pool", f"pooling_param {{ {PADDED} }}"),
            layer("all", "Concat", "one three pool", "all"),
            convolve("up", "all", 8, "kernel_size: 2 stride: 2 group: 2", "Deconvolution") + normalise("up"),
        ],
        "up",
    ),
    "joined": Block(
        (3, 8, 7, 6),
        [
            convolve("stem", "x", 40) + rectify("stem"),
            layer("cut", "Slice", "stem", "left middle right", "slice_param { slice_point: [8, 24] }"),
            convolve("point", "left", 24) + rectify("point"),
            convolve("halves", "middle", 16, f"{PADDED} group: 2") + rectify("halves"),
            layer("mix", "ShuffleChannel", "right", "mix", "shuffle_channel_param { group: 2 }"),
            layer("first", "Concat", "point mix halves", "first"),
            convolve("normal", "first", 8, PADDED) + normalise("normal"),
            convolve("bare", "first", 16, "kernel_size: 1 bias_term: false"),
            convolve("each", "first", 56, f"{PADDED} group: 56") + rectify("each"),
            layer("second", "Concat", "normal bare each", "second"),
        ],
        "second",
    ),
    "pointwise": Block(
        (3, 8, 5, 7),
        [
            convolve("stem", "x", 8) + normalise("stem", activation=None),
            layer("gate", "Sigmoid", "stem", "gate") + layer("swish", "Eltwise", "stem gate", "swish", PRODUCT),
            layer("soft", "BNLL", "swish", "soft")
            + layer("root", "Power", "soft", "soft", "power_param { power: 0.5 }"),
            layer("log", "Log", "soft", "soft") + layer("elu", "ELU", "soft", "soft") + convolve("mix", "soft", 8),
            layer("up", "Power", "mix", "up", "power_param { shift: 3 }") + layer("cap", "ReLU6", "up", "up"),
            layer("sixth", "Power", "up", "up", "power_param { scale: 0.125 }"),
            layer("hard", "Eltwise", "up mix", "hard", PRODUCT),
        ],
        "hard",
    ),
    "excited": Block(
        (3, 8, 7, 6),
        [
            convolve("stem", "x", 16) + convolve("a", "stem", 16) + excite("a", convolve("a/up", "a/mean", 16)),
            layer("first", "Axpy", "a/up a stem", "first") + rectify("first"),
            convolve("b", "first", 16) + excite("b", dense("b/up", "b/mean", 16)),
            layer("gated", "Scale", "b b/up", "b", "scale_param { axis: 0 }") + add("second", "first", "b"),
            layer("unit", "Normalize", "second", "unit", "norm_param { across_spatial: false }"),
            layer("zoom", "Interp", "unit", "zoom", "interp_param { zoom_factor: 2 }"),
            layer("cut", "Crop", "zoom x", "cut", "crop_param { offset: 2 }") + layer("bias", "Bias", "cut", "cut"),
            convolve("spread", "cut", 16, f"{PADDED} group: 16", "Deconvolution") + add("third", "cut", "spread"),
        ],
        "third",
    ),
    "preactivated": Block(
        (4, 6, 5, 5),
        [
            convolve("stem", "x", 6),
            normalise("stem", "ready")
            + convolve("odd", "ready", 6, PADDED)
            + layer("sum", "Eltwise", "stem odd", "sum"),
            layer("gain", "Scale", "sum", "gain") + rectify("gain") + add("twice", "gain", "gain"),
            layer("turned", "Permute", "twice", "turned", "permute_param { order: [0, 2, 3, 1] }"),
            layer("back", "Permute", "turned", "back", "permute_param { order: [0, 3, 1, 2] }"),
        ],
        "back",
    ),
}
