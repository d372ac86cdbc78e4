"""One list of small cases for all layers. Each runs on every engine that is present."""

import caffelite

from .attention_cases import ATTENTION_CASES
from .case import Case, distinct, labels, probabilities
from .fork_cases import FORK_CASES
from .sequence_cases import SEQUENCE_CASES, SmallWeights


def against_targets(kind, name, shape, settings=""):
    return Case(kind, name, {"x": shape, "t": shape}, settings, values={"t": probabilities})


def projected(name, shape, classes, settings="", loss="", axis=1):
    own = f"inner_product_param {{ num_output: {classes} {settings} }} loss_param {{ {loss} }}"
    return Case(
        "InnerProductSoftmaxLoss", name, {"x": shape, "label": shape[:axis]}, own, values={"label": labels(classes)}
    )


def convolution(name, shape, settings):
    return Case("Convolution", name, {"x": shape}, f"convolution_param {{ {settings} }}")


def deconvolution(name, shape, settings):
    return Case("Deconvolution", name, {"x": shape}, f"convolution_param {{ {settings} }}")


def recurrent(kind, name, settings="", tops="y", **more):
    shapes = {"x": (3, 2, 2, 2), "marks": (3, 2), **more}
    own = f"recurrent_param {{ num_output: 3 {settings} }}"
    return SmallWeights(kind, name, shapes, own, tops, values={"marks": lambda _: [[0, 0], [1, 1], [0, 1]]})


def pooling(name, shape, settings, tops="y"):
    return Case("Pooling", name, {"x": shape}, f"pooling_param {{ {settings} }}", tops, values={"x": distinct})


def scored(kind, name, shape, settings="", axis=1, tops="y"):
    shapes = {"x": shape, "label": shape[:axis] + shape[axis + 1 :]}
    return Case(kind, name, shapes, settings, tops, values={"label": labels(shape[axis])})


IMAGE = {"x": (3, 8, 5, 4)}
ODD = {"x": (2, 3, 5, 3)}
PAIR = {"x": (2, 3, 5), "z": (2, 3, 5)}
SMOOTH = {"x": distinct}
SCORES = {"x": (5, 3), "label": (5,)}
PAIRS = {"x": (8, 3), "z": (8, 3), "same": (8,)}
WAYS = "SUM", "ASUM", "SUMSQ", "MEAN"
STOCHASTIC = "pooling_param { pool: STOCHASTIC kernel_size: 2 stride: 2 }"
LEGACY_MARGIN = "contrastive_loss_param { margin: 6 legacy_version: true }"
VALID_ONLY = "loss_param { ignore_label: 2 normalization: VALID }"

CASES = [
    Case("Split", "three", ODD, tops="a b c"),
    Case("Split", "one", ODD),
    Case("ReLU", "plain", ODD, values=SMOOTH),
    Case("ReLU", "leaky-in-place", IMAGE, "relu_param { negative_slope: 0.25 }", "x", values=SMOOTH),
    Case("ReLU", "negative-slope-in-place", ODD, "relu_param { negative_slope: -2 }", "x", values=SMOOTH),
    Case("TanH", "plain", ODD),
    Case("Sigmoid", "in-place", ODD, tops="x"),
    Case("PReLU", "channels", IMAGE, values=SMOOTH),
    Case("PReLU", "rows-in-place", {"x": (7, 16)}, tops="x", values=SMOOTH),
    Case("PReLU", "shared", ODD, "prelu_param { channel_shared: true }", values=SMOOTH),
    Case("Eltwise", "sum", PAIR),
    Case("Eltwise", "coefficients", PAIR | {"w": (2, 3, 5)}, "eltwise_param { coeff: [0.5, -1, 2] }"),
    Case("Eltwise", "product-in-place", PAIR, "eltwise_param { operation: PROD }", "x"),
    Case("Eltwise", "max", PAIR, "eltwise_param { operation: MAX }", values=SMOOTH),
    Case("Scale", "bias", IMAGE, "scale_param { bias_term: true }"),
    Case("Scale", "last-axis-in-place", ODD, "scale_param { axis: -1 }", "x"),
    Case("Scale", "many-rows", {"x": (700, 300)}, "scale_param { bias_term: true }"),
    Case("Scale", "two-axes", ODD, "scale_param { num_axes: 2 bias_term: true }"),
    Case("Scale", "two-bottoms", ODD | {"s": (2, 3)}, "scale_param { axis: 0 }"),
    Case("BatchNorm", "batch", IMAGE),
    Case("BatchNorm", "odd-in-place", ODD, tops="x"),
    Case("BatchNorm", "rows", {"x": (300, 24)}),
    Case("BatchNorm", "vector", {"x": (9,)}),
    Case("BatchNorm", "large-planes", {"x": (3, 2, 60, 60)}),
    Case("BatchNorm", "stored", IMAGE, phase=caffelite.TEST),
    Case("InnerProduct", "image", IMAGE, "inner_product_param { num_output: 7 }"),
    Case("InnerProduct", "transposed", ODD, "inner_product_param { num_output: 8 transpose: true axis: 2 }"),
    Case("InnerProduct", "no-bias", {"x": (1, 16)}, "inner_product_param { num_output: 1 bias_term: false }"),
    convolution("3x3", (2, 8, 6, 5), "num_output: 16 kernel_size: 3 pad: 1"),
    convolution("1x1", (2, 3, 4, 5), "num_output: 5 kernel_size: 1 bias_term: false"),
    convolution("strided", (2, 3, 9, 8), "num_output: 4 kernel_h: 3 kernel_w: 2 stride_h: 2 stride_w: 3 pad_h: 2"),
    convolution("dilated-groups", (1, 4, 9, 9), "num_output: 6 kernel_size: 3 dilation: 2 group: 2"),
    convolution("depthwise", (2, 8, 5, 5), "num_output: 8 kernel_size: 3 pad: 1 group: 8"),
    convolution("0d", (4, 6), "num_output: 3 kernel_size: 1"),
    convolution("1d", (2, 3, 11), "num_output: 4 kernel_size: 4 stride: 2"),
    convolution("3d", (2, 2, 4, 5, 4), "num_output: 3 kernel_size: [2, 3, 2] pad: [0, 1, 1]"),
    convolution("axis-2", (2, 2, 3, 5, 5), "num_output: 4 kernel_size: 3 axis: 2"),
    Case("Convolution", "two-bottoms", PAIR, "convolution_param { num_output: 2 kernel_size: 2 }", "a b"),
    Case("Convolution", "in-place", ODD, "convolution_param { num_output: 3 kernel_size: 3 pad: 1 }", "x"),
    pooling("max", (2, 4, 7, 6), "kernel_size: 3 stride: 2"),
    pooling("max-padded", (2, 3, 5, 6), "kernel_size: 3 stride: 2 pad: 1"),
    pooling("max-global", (2, 3, 4, 5), "global_pooling: true"),
    pooling("max-mask", (2, 3, 5, 6), "kernel_size: 2 stride: 2", "y mask"),
    pooling("average-overhang", (2, 4, 6, 6), "pool: AVE kernel_size: 3 stride: 2 pad: 1"),
    pooling("average-gaps", (1, 2, 6, 7), "pool: AVE kernel_size: 1 stride: 3"),
    pooling("average-floor", (1, 2, 6, 7), "pool: AVE kernel_size: 3 stride: 2 round_mode: FLOOR"),
    pooling("average-global", (2, 8, 4, 5), "pool: AVE global_pooling: true"),
    Case("Softmax", "spatial", IMAGE),
    Case("Softmax", "rows-in-place", {"x": (5, 100)}, tops="x"),
    Case("Softmax", "fast", {"x": (6, 10)}, "softmax_param { algorithm: FAST }"),
    Case("Softmax", "log-in-place", ODD, "softmax_param { algorithm: LOG axis: 2 }", "x"),
    scored("SoftmaxWithLoss", "rows", (6, 70)),
    scored("SoftmaxWithLoss", "few-classes", (9, 3), "loss_weight: 0.5 loss_param { normalization: NONE }"),
    scored("SoftmaxWithLoss", "spatial-ignore", (2, 4, 3, 5), "loss_param { ignore_label: 1 }"),
    scored("SoftmaxWithLoss", "probabilities", (3, 2, 5), "softmax_param { axis: 2 }", 2, "y prob"),
    scored("SoftmaxWithLoss", "smoothed", (5, 67), "loss_param { label_smoothing: 0.125 ignore_label: 63 }"),
    scored("SoftmaxWithLoss", "weighted", (2, 3, 6), "loss_param { class_weighting: [0.5, 0, 2] }"),
    scored("SoftmaxWithLoss", "both", (7, 3), "loss_param { class_weighting: [0.5, 1, 2] label_smoothing: 0.25 }"),
    Case("LogSoftmax", "vector", {"x": (90,)}),
    Case("LogSoftmax", "spatial", ODD),
    scored("NLLLoss", "rows", (6, 70), "loss_param { normalization: BATCH_SIZE }"),
    scored("NLLLoss", "axis-ignore", (2, 3, 4, 2), "nll_loss_param { axis: 2 } loss_param { ignore_label: 0 }", 2),
    scored("NLLLoss", "smoothed", (7, 3), "loss_param { class_weighting: [0.5, 1, 2] label_smoothing: 0.25 }"),
    against_targets("SoftmaxCrossEntropyLoss", "rows", (4, 70)),
    against_targets("SoftmaxCrossEntropyLoss", "spatial", (2, 5, 6), "loss_weight: 2"),
    scored("SoftmaxCrossEntropyLoss", "labels", (4, 5)),
    scored("SoftmaxCrossEntropy2Loss", "spatial", (2, 5, 3)),
    against_targets("KLDivLoss", "rows", (4, 70)),
    against_targets("KLDivLoss", "vector", (9,), "kl_div_loss_param { size_average: false }"),
    against_targets("KLDivLoss", "spatial", (2, 5, 6), "kl_div_loss_param { size_average: true }"),
    projected("plain", (6, 8), 70),
    projected("sequence", (3, 4, 5), 9, "axis: 2 transpose: true", "ignore_label: 2 label_smoothing: 0.125", axis=2),
    projected("no-bias", (5, 2, 3), 4, "bias_term: false", "class_weighting: [1, 2, 0.5, 1]"),
    Case("Embed", "repeats", {"x": (4, 3)}, "embed_param { num_output: 5 input_dim: 6 }", values={"x": labels(6)}),
    Case("Dropout", "test", ODD, phase=caffelite.TEST),
    Case("Dropout", "train-in-place", ODD, "dropout_param { dropout_ratio: 0.25 }", "x"),
    Case("Dropout", "test-scaled-down", ODD, "dropout_param { scale_train: false }", phase=caffelite.TEST),
    Case("Power", "scaling-in-place", ODD, "power_param { scale: 0.25 }", "x"),
    Case("Power", "affine", ODD, "power_param { scale: -2 shift: 1 }"),
    Case("Power", "square-in-place", ODD, "power_param { power: 2 scale: 0.5 shift: -1 }", "x"),
    Case("Power", "constant", ODD, "power_param { power: 0 }"),
    Case("Power", "root", ODD, "power_param { power: -0.5 scale: 0.5 shift: 3 }"),
    Case("Power", "cube", ODD, "power_param { power: 3 scale: 0.5 shift: 1 }"),
    scored("Accuracy", "per-class", (20, 4), "accuracy_param { top_k: 2 ignore_label: 0 }", tops="y each"),
    scored("Accuracy", "spatial", (3, 70, 5), "accuracy_param { top_k: 30 ignore_label: 63 }"),
    Case("BatchNorm", "scale-bias-in-place", ODD, "batch_norm_param { scale_bias: true }", "x"),
    Case("BatchNorm", "scale-bias-stored", ODD, "batch_norm_param { scale_bias: true }", phase=caffelite.TEST),
    deconvolution("upsampling", (2, 8, 4, 3), "num_output: 16 kernel_size: 4 stride: 2 pad: 1"),
    deconvolution("dilated-groups", (2, 4, 3, 4), "num_output: 6 kernel_size: 2 stride: 3 dilation: 2 group: 2"),
    deconvolution("1d", (2, 3, 5), "num_output: 2 kernel_size: 3 bias_term: false"),
    Case("Im2col", "padded", ODD, "convolution_param { kernel_size: 2 pad: 1 stride: 2 }"),
    pooling("average-overhang-unpadded", (2, 4, 6, 6), "pool: AVE kernel_size: 3 stride: 2"),
    pooling("average-padded", (2, 4, 5, 5), "pool: AVE kernel_size: 3 pad: 1"),
    pooling("ceil-mode", (1, 2, 6, 7), "kernel_size: 3 stride: 2 ceil_mode: false"),
    Case("Pooling", "stochastic", ODD, STOCHASTIC, values={"x": probabilities}),
    Case("Pooling", "stochastic-test", ODD, STOCHASTIC, phase=caffelite.TEST, values={"x": probabilities}),
    Case("SPP", "max", {"x": (2, 3, 7, 6)}, "spp_param { pyramid_height: 3 }", values=SMOOTH),
    Case("SPP", "average", ODD, "spp_param { pyramid_height: 2 pool: AVE }"),
    Case("LRN", "across", IMAGE, "lrn_param { alpha: 0.5 k: 2 }"),
    Case("LRN", "rows-in-place", {"x": (5, 24, 1, 1)}, "lrn_param { local_size: 7 beta: 0.5 }", "x"),
    Case("LRN", "within", ODD, "lrn_param { local_size: 3 norm_region: WITHIN_CHANNEL }"),
    Case("LayerNorm", "sequence", {"x": (2, 3, 7)}),
    Case("LayerNorm", "rows", {"x": (3, 9)}, "layer_norm_param { epsilon: 0.5 }"),
    Case("LayerNorm", "from-axis-1", {"x": (2, 3, 4, 2)}, "layer_norm_param { axis: -3 enable_cuda_impl: true }"),
    Case("MVN", "large-eps", ODD, "mvn_param { eps: 0.5 }"),
    Case("MVN", "mean-only", ODD, "mvn_param { normalize_variance: false across_channels: true }"),
    Case("AbsVal", "in-place", ODD, tops="x", values=SMOOTH),
    Case("BNLL", "in-place", ODD, tops="x"),
    Case("Clip", "plain", ODD, "clip_param { min: -0.5 max: 1 }", values=SMOOTH),
    Case("ELU", "in-place", ODD, "elu_param { alpha: 0.5 }", "x", values=SMOOTH),
    Case("Exp", "base", ODD, "exp_param { base: 2 scale: 0.5 shift: 1 }"),
    Case("Log", "in-place", ODD, "log_param { base: 10 scale: 0.5 shift: 3 }", "x"),
    Case("Swish", "beta", ODD, "swish_param { beta: 1.5 }"),
    Case("Threshold", "plain", ODD, "threshold_param { threshold: 0.25 }", differentiable=False),
    Case("Bias", "channels-in-place", ODD, tops="x"),
    Case("Bias", "two-bottoms", ODD | {"b": (3, 5)}),
    Case("Flatten", "middle", ODD, "flatten_param { end_axis: 2 }"),
    Case("Reshape", "copy-and-infer", ODD, "reshape_param { shape { dim: [0, -1, 3] } }"),
    Case("Concat", "channels", {"x": (2, 8, 3, 2), "z": (2, 16, 3, 2)}),
    Case("Concat", "many", {name: (3, 1 + at % 3) for at, name in enumerate("xabcdefghi")}),
    Case("Slice", "points", ODD, "slice_param { axis: 2 slice_point: [1, 3] }", "a b c"),
    Case("Crop", "offsets", ODD | {"like": (1, 1, 3, 2)}, "crop_param { offset: [2, 1] }"),
    Case("Tile", "rows", ODD, "tile_param { axis: 2 tiles: 3 }"),
    Case("BatchReindex", "repeats", {"x": (3, 4), "index": (7,)}, values={"index": labels(3)}),
    Case("Filter", "some", {"x": (6, 4), "keep": (6, 1)}, values={"keep": labels(2)}),
    *(Case("Reduction", way, ODD, f"reduction_param {{ axis: 2 operation: {way} }}", values=SMOOTH) for way in WAYS),
    Case("ArgMax", "top-2", ODD, "argmax_param { top_k: 2 out_max_val: true }", differentiable=False),
    Case("ArgMax", "axis", ODD, "argmax_param { axis: 1 }", differentiable=False),
    Case("EuclideanLoss", "weighted", PAIR, "loss_weight: 2"),
    Case("ContrastiveLoss", "legacy", PAIRS, LEGACY_MARGIN, values={"same": labels(2)}),
    scored("HingeLoss", "squared", (6, 5), "hinge_loss_param { norm: L2 }"),
    Case("HingeLoss", "plain", {"x": (6, 5), "label": (6,)}, values=SMOOTH | {"label": labels(5)}),
    Case("MultinomialLogisticLoss", "rows", SCORES, values={"x": probabilities, "label": labels(3)}),
    Case(
        "InfogainLoss",
        "matrix",
        SCORES | {"gain": (3, 3)},
        "loss_param { ignore_label: 1 }",
        values={"label": labels(3)},
    ),
    against_targets("SigmoidCrossEntropyLoss", "soft", (4, 5)),
    Case("SigmoidCrossEntropyLoss", "ignore", PAIR, VALID_ONLY, values={"z": labels(3)}),
    recurrent("LSTM", "static", static=(2, 5)),
    recurrent("LSTM", "exposed", "expose_hidden: true", "y h c", h0=(1, 2, 3), c0=(1, 2, 3)),
    recurrent("RNN", "plain"),
    recurrent("RNN", "static-exposed", "expose_hidden: true", "y h", static=(2, 5), h0=(1, 2, 3)),
    Case(
        "LSTMUnit",
        "mixed",
        {"x": (1, 4, 2), "gates": (1, 4, 8), "marks": (1, 4)},
        "",
        "c h",
        values={"marks": labels(2)},
    ),
    *ATTENTION_CASES,
    *FORK_CASES,
    *SEQUENCE_CASES,
]
