"""The forks' layers, for the list of cases that runs on every engine."""

import numpy as np

import caffelite

from .case import Case, distinct, labels, probabilities

IMAGE = {"x": (2, 4, 4, 6)}
SMOOTH = {"x": distinct}
INEXACT = {"differentiable": False}  # no gradient, or a fork's that is not the true one
ROIS = [[0, 0, 0, 11, 7], [1, 3, 1, 9, 6], [1, -4, 2, 3, 20], [0, 5, 5, 5, 5], [0, 40, 40, 50, 50]]
BOXES = [[0, 1, 0, 0, 0, 0.5, 0.25, 0], [0, 2, 0, 0.25, 0.5, 0.75, 1, 1], [1, 1, 0, 0.25, 0.25, 0.5, 0.75, 0]]


class PositiveParameters(Case):
    """For stored variances."""

    def net(self, precision):
        net = super().net(precision)
        for blob in net.params["op"]:
            blob.data[...] = np.abs(blob.data) + 0.5
        return net


def given(values):
    return lambda shape: np.reshape(values, shape).astype(np.float32)


def one_place_a_window(shape):
    """A mask as 2 x 2 pooling writes it."""
    rows, columns = 2 * np.indices(shape[2:])[:, None, None] + np.random.default_rng(2).integers(2, size=(2, *shape))
    return rows * 2 * shape[3] + columns


def priors(shape):
    starts = np.random.default_rng(4).integers(32, size=(shape[2] // 4, 2)) / 64
    return np.stack([np.hstack([starts, starts + 0.375]).ravel(), np.full(shape[2], 0.125)])[None]


def regions(kind, settings):
    shapes = IMAGE | {"rois": (len(ROIS), 5)}
    return Case(kind, "regions", shapes, settings, values=SMOOTH | {"rois": given(ROIS)}, fixed=("rois",))


def labelled(kind, name, settings, tops="y", scores=(6, 4), shape=(6,), classes=4, **options):
    shapes, values = {"x": scores, "label": shape}, {"label": labels(classes)}
    return Case(kind, name, shapes, settings, tops, values=values, fixed=("label",), **options)


def forward_only(kind, name, shapes, settings, tops="y", **values):
    return Case(kind, name, shapes, settings, tops, values=values, differentiable=False, fixed=tuple(shapes))


FORK_CASES = [
    Case("Permute", "channels-last", IMAGE, "permute_param { order: [0, 2, 3] }"),
    Case("Transpose", "all", IMAGE, "transpose_param { dim: [3, 2, 0, 1] }"),
    Case("Reverse", "rows", IMAGE, "reverse_param { axis: 2 }"),
    Case("ShuffleChannel", "two", {"x": (2, 6, 3, 2)}, "shuffle_channel_param { group: 2 }"),
    Case("Reorg", "darknet", IMAGE, "reorg_param { stride: 2 }"),
    Case("Reorg", "reverse", IMAGE, "reorg_param { stride: 2 reverse: true }"),
    Case("Reshape", "pixel-shuffle", {"x": (2, 8, 2, 3)}, "reshape_param { pixelshuffler: 2 }"),
    Case("CropCenter", "spatial", IMAGE, "crop_center_param { crop_size: [0, 0, 1, 2] }"),
    Case("ReLU6", "in-place", IMAGE, tops="x", values={"x": lambda shape: 4 * distinct(shape)}),
    Case("ReLU6", "leaky", IMAGE, "relu6_param { negative_slope: 0.25 }", values=SMOOTH),
    Case("Mish", "in-place", IMAGE, tops="x"),
    Case("Axpy", "image", {"a": (2, 4, 1, 1)} | IMAGE | {"z": IMAGE["x"]}),
    Case("ConvolutionDepthwise", "3x3", {"x": (2, 8, 5, 5)}, "convolution_param { kernel_size: 3 pad: 1 stride: 2 }"),
    Case("DepthwiseConvolution", "doubling", IMAGE, "convolution_param { num_output: 8 group: 4 kernel_size: 3 }"),
    Case("Normalize", "image", IMAGE),
    Case("Normalize", "pixels-in-place", IMAGE, "norm_param { across_spatial: false channel_shared: false }", "x"),
    Case("BN", "learn", IMAGE, "bn_param { bn_mode: LEARN }", "y mean variance"),
    Case("BN", "inference-in-place", IMAGE, "bn_param { bn_mode: INFERENCE }", "x"),
    Case("BN", "running-in-place", IMAGE, "bn_param { momentum: 0.75 }", "x"),
    PositiveParameters("BN", "stored", IMAGE, "bn_param { frozen: false }", phase=caffelite.TEST),
    PositiveParameters("BN", "frozen-in-place", IMAGE, "bn_param { frozen: true }", "x"),
    Case("Upsample", "nearest", IMAGE, "upsample_param { scale: 3 }"),
    Case("Upsample", "to-size", IMAGE, "upsample_param { upsample_h: 8 upsample_w: 18 }"),
    Case("Upsample", "unpool", IMAGE | {"mask": IMAGE["x"]}, values={"mask": one_place_a_window}, fixed=("mask",)),
    Case("Interp", "zoom", IMAGE, "interp_param { zoom_factor: 3 }"),
    Case("Interp", "shrink-cropped", IMAGE, "interp_param { shrink_factor: 2 pad_beg: -1 }"),
    Case("Interp", "like", IMAGE | {"like": (1, 1, 7, 3)}, fixed=("like",)),
    regions("ROIPooling", "roi_pooling_param { pooled_h: 2 pooled_w: 3 spatial_scale: 0.5 }"),
    regions("PSROIPooling", "psroi_pooling_param { output_dim: 1 group_size: 2 spatial_scale: 0.5 }"),
    Case("SmoothL1Loss", "plain", {"x": (5, 8), "t": (5, 8)}, values=SMOOTH),
    Case(
        "SmoothL1Loss",
        "weighted",
        dict.fromkeys(["x", "t", "inside", "outside"], IMAGE["x"]),
        "smooth_l1_loss_param { sigma: 1.5 } loss_weight: 2",
        values={"outside": probabilities},
        fixed=("inside", "outside"),
    ),
    regions("ROIAlign", "roi_align_param { pooled_h: 2 pooled_w: 3 spatial_scale: 0.5 }"),
    Case("L1Loss", "plain", {"x": (5, 8), "t": (5, 8)}, "loss_weight: 2", values=SMOOTH),
    Case(
        "Unpooling",
        "mask",
        IMAGE | {"mask": IMAGE["x"]},
        "unpooling_param { kernel_size: 2 stride: 2 }",
        values={"mask": one_place_a_window},
        fixed=("mask",),
    ),
    Case("Unpooling", "corner", IMAGE, "unpooling_param { kernel_size: 2 stride: 2 unpool_size: 12 }"),
    Case(
        "Unpooling",
        "shares",
        IMAGE,
        "unpooling_param { unpool: AVE kernel_size: 3 stride: 2 unpool_h: 8 unpool_w: 12 }",
    ),
    Case("Unpooling", "tile", IMAGE, "unpooling_param { unpool: TILE kernel_h: 3 kernel_w: 1 stride: 2 }"),
    labelled(
        "SegAccuracy",
        "maps",
        "seg_accuracy_param { ignore_label: [1, 4] }",
        "y",
        IMAGE["x"],
        (2, 1, 4, 6),
        5,
        **INEXACT,
    ),
    labelled("SegAccuracy", "totals", "seg_accuracy_param { reset: false }", "y", IMAGE["x"], (2, 1, 4, 6), **INEXACT),
    labelled(
        "SigmoidCrossEntropyLoss",
        "balanced",
        "loss_param { class_balanced: true ignore_label: 2 }",
        "y",
        (3, 8),
        (3, 8),
        3,
    ),
    labelled("CenterLoss", "centres", "center_loss_param { num_output: 5 } loss_weight: 0.5", **INEXACT),
    labelled("MarginInnerProduct", "single", "margin_inner_product_param { num_output: 5 }", **INEXACT),
    labelled(
        "MarginInnerProduct",
        "quadruple",
        "margin_inner_product_param { num_output: 5 type: QUADRUPLE base: 2 }",
        "y lambda",
        **INEXACT,
    ),
    labelled("SoftmaxWithLossOHEM", "fixed", "loss_param { normalization: PRE_FIXED pre_fixed_normalizer: 2.5 }"),
    labelled("SoftmaxWithLossOHEM", "each", "loss_param { ignore_label: 1 }", "y p each"),
    Case(
        "SmoothL1LossOHEM",
        "each",
        dict.fromkeys(["x", "t", "inside"], (5, 8)),
        tops="y each",
        values=SMOOTH | {"inside": labels(2)},
        fixed=("inside",),
    ),
    forward_only(
        "BoxAnnotatorOHEM",
        "hardest",
        {"rois": (len(ROIS), 5), "x": (len(ROIS), 1), "label": (len(ROIS),), "weights": (len(ROIS), 8)},
        "box_annotator_ohem_param { roi_per_img: 2 }",
        "y kept",
        rois=given(ROIS),
        label=labels(3),
    ),
    forward_only(
        "PriorBox", "ratios", IMAGE | {"image": (2, 3, 32, 48)}, "prior_box_param { min_size: 8 aspect_ratio: 2 }"
    ),
    forward_only(
        "PriorBox", "dense", IMAGE | {"image": (2, 3, 32, 48)}, "prior_box_param { fixed_size: 12 density: 2 }"
    ),
    forward_only("ContinuationIndicator", "steps", {}, "continuation_indicator_param { time_step: 3 batch_size: 2 }"),
    forward_only(
        "DetectionOutput",
        "centres",
        {"x": (2, 48), "scores": (2, 36), "priors": (1, 2, 48)},
        "detection_output_param { num_classes: 3 code_type: CENTER_SIZE keep_top_k: 5 }",
        priors=priors,
    ),
    Case(
        "MultiBoxLoss",
        "centres",
        {"x": (2, 48), "scores": (2, 36), "priors": (1, 2, 48), "label": (1, 1, 3, 8)},
        "multibox_loss_param { num_classes: 3 code_type: CENTER_SIZE neg_pos_ratio: 1 }",
        values={"priors": priors, "label": given(BOXES)},
        fixed=("priors", "label"),
    ),
    Case(
        "MultiBoxLoss",
        "unmined",
        {"x": (2, 48), "scores": (2, 36), "priors": (1, 2, 48), "label": (1, 1, 3, 8)},
        "multibox_loss_param { num_classes: 3 mining_type: NONE }",
        values={"priors": priors, "label": given(BOXES)},
        fixed=("priors", "label"),
    ),
    forward_only(
        "DetectionEvaluate",
        "two-images",
        {"x": (1, 1, 3, 7), "label": (1, 1, 3, 8)},
        "detection_evaluate_param { num_classes: 3 }",
        x=given([[0, 1, 0.5, *box[3:7]] for box in BOXES]),
        label=given(BOXES),
    ),
    forward_only(
        "Proposal",
        "scored",
        {"x": (1, 4, 4, 6), "offsets": (1, 8, 4, 6), "info": (1, 3)},
        "proposal_param { ratio: [0.5, 2] scale: 2 post_nms_topn: 9 }",
        "y scores",
        info=given([64, 96, 1]),
    ),
    forward_only(
        "YoloDetectionOutput",
        "one-grid",
        {"x": (2, 14, 3, 3)},
        "yolo_detection_output_param { num_classes: 2 num_box: 2 biases: [1, 2, 2, 1] confidence_threshold: 0.4 }",
    ),
    forward_only(
        "Yolov3DetectionOutput",
        "two-grids",
        {"x": (1, 7, 2, 2), "fine": (1, 7, 4, 4)},
        "yolov3_detection_output_param { num_classes: 2 num_box: 1 biases: [9, 12, 30, 20] mask: [1, 0] "
        "anchors_scale: [32, 16] confidence_threshold: 0.2 }",
    ),
]
