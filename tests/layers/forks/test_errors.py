"""Settings and shapes that a layer refuses, and the forks' layers that are missing."""

import re

import pytest

import caffelite
from caffelite.proto import caffe_pb2, unsupported

from ...nets import build, builtin_layer_types, inputs, layer

X = [(2, 4, 6, 6)]
ROIS = [*X, (3, 5)]
SSD = [(1, 8), (1, 6), (1, 2, 8)]
RPN = [(1, 2, 3, 3), (1, 4, 3, 3), (1, 3)]
GRID = [(1, 6, 2, 2)]
ONE_BOX = "num_classes: 1 num_box: 1"
ONE_GRID = f"{ONE_BOX} biases: [1, 1] mask_group_num: 1 anchors_scale: 8"

REFUSED = {
    ("Permute", "permute_param"): [(X, "order: [0, 0]", "none of them twice"), (X, "order: 4", "order [4] must")],
    ("Transpose", "transpose_param"): [(X, "dim: [1, 0]", "must name each axis")],
    ("Reverse", "reverse_param"): [(X, "axis: 4", "axis 4 is out of range")],
    ("ShuffleChannel", "shuffle_channel_param"): [(X, "group: 3", "group 3 must divide"), (X, "group: 0", "above 0")],
    ("Reorg", "reorg_param"): [
        (X, "", "stride must be set"),
        (X, "stride: 3", "must divide the channels"),
        ([(1, 4, 3, 4)], "stride: 2", "must divide the height and width"),
    ],
    ("CropCenter", "crop_center_param"): [(X, "crop_size: 1", "each axis"), (X, "crop_size: [0, 0, 3, 0]", "nothing")],
    ("ReLU6", "relu6_param"): [(X, "negative_slope: -1", "negative_slope must be 0 or more, not -1")],
    ("Axpy", "loss_param"): [([(2, 3, 1, 1), *X, *X], "", "(N, C, 1, 1)"), (X * 3, "", "(N, C, 1, 1)")],
    ("Normalize", "norm_param"): [([(4,)], "", "at least 2 axes"), (X, "eps: nan", "eps must be 0 or more")],
    ("BN", "bn_param"): [
        (X, "bn_mode: LEARN frozen: true", "mixes SegNet's bn_mode with yjxiong's frozen"),
        (X, "momentum: 2", "momentum must be from 0 to 1"),
    ],
    ("Upsample", "upsample_param"): [
        (X, "scale: 0", "scale must be set and above 0"),
        (X, "scale: 2 scale_h: 2 scale_w: 2", "not both"),
        (X, "pad_out_h: true", "need a pooling mask"),
        (X, "upsample_h: 97 upsample_w: 97", "(97, 97), which is not a whole multiple"),
        (X, "scale: 2 upsample_h: 96 upsample_w: 96", "(96, 96), which is not (2, 2) times"),
        (X * 2, "upsample_h: 9", "upsample_w must be set"),
        (X * 2, "scale: 3 pad_out_h: true", "need a scale of 2"),
        ([*X, (2, 4, 6, 5)], "", "must have one shape"),
        ([(2, 4)], "scale: 2", "(num, channels, height, width)"),
    ],
    ("Interp", "interp_param"): [
        (X, "height: 3", "both height and width"),
        (X, "zoom_factor: 0", "zoom_factor must be set and above 0"),
        (X, "zoom_factor: 2 pad_beg: 1", "can only crop"),
        (X, "zoom_factor: 2 pad_end: -6", "leave nothing"),
    ],
    ("ROIPooling", "roi_pooling_param"): [
        (ROIS, "pooled_h: 2", "pooled_w must be set"),
        ([*X, (3, 4)], "pooled_h: 2 pooled_w: 2", "needs ROIs of shape (count, 5)"),
    ],
    ("PSROIPooling", "psroi_pooling_param"): [
        (ROIS, "output_dim: 1 group_size: 2", "spatial_scale must be finite and above 0"),
        (ROIS, "spatial_scale: 1 output_dim: 2 group_size: 2", "need 8 channels"),
    ],
    ("SmoothL1Loss", "smooth_l1_loss_param"): [(X * 2, "sigma: 0", "sigma must"), (ROIS, "", "must have one shape")],
    ("PriorBox", "prior_box_param"): [
        (X * 2, "", "min_size must be set"),
        (X * 2, "min_size: 9 max_size: 9", "one larger value for each min_size"),
        (X * 2, "min_size: 9 aspect_ratio: 0", "aspect_ratio must be finite and above 0"),
        (X * 2, "min_size: 9 variance: [1, 2]", "give one or four"),
        (X * 2, "min_size: 9 step: 2 step_h: 2", "not both"),
        (X * 2, "min_size: 9 img_h: 2", "img_w must be finite and above 0"),
    ],
    ("DetectionOutput", "detection_output_param"): [
        (SSD, "", "num_classes must be set"),
        (SSD, "num_classes: 4", "2 priors and 4 classes need 8 scores"),
        (SSD, "num_classes: 3 share_location: false", "need 24 offsets"),
        (SSD, "num_classes: 3 nms_param { eta: 0 }", "eta must be above 0"),
        ([*SSD[:2], (1, 16)], "num_classes: 3", "needs priors of shape"),
    ],
    ("Proposal", "proposal_param"): [
        (RPN, "ratio: 1", "at least one ratio and one scale"),
        (RPN, "ratio: 1 scale: [1, 2]", "2 anchors need"),
    ],
    ("YoloDetectionOutput", "yolo_detection_output_param"): [
        (GRID, ONE_BOX, "needs 2 biases"),
        (X, f"{ONE_BOX} biases: [1, 1]", "shapes start (2, 6)"),
    ],
    ("Yolov3DetectionOutput", "yolov3_detection_output_param"): [
        (GRID, ONE_GRID, "1 mask values"),
        (GRID, f"{ONE_GRID} mask: 1", "mask 1 is not one of the 1 pairs"),
    ],
}


@pytest.mark.parametrize(
    ("kind", "field", "shapes", "settings", "message"), [(*key, *row) for key, rows in REFUSED.items() for row in rows]
)
def test_refused(kind, field, shapes, settings, message):
    named = {f"x{at}": shape for at, shape in enumerate(shapes)}
    with pytest.raises(caffelite.ModelError, match=f"layer 'op'.*{re.escape(message)}"):
        build(inputs(**named), layer("op", kind, " ".join(named), "y", f"{field} {{ {settings} }}"))


@pytest.mark.parametrize(("kind", "settings"), [("BN", ""), ("Normalize", "norm_param { channel_shared: false }")])
def test_the_channels_cannot_change(kind, settings):
    net = build(inputs(x=X[0]), layer("op", kind, "x", "y", settings))
    net.blobs["x"].reshape(2, 5, 6, 6)
    with pytest.raises(caffelite.ModelError, match="for 4 channels"):
        net.forward()


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("RegionLoss", "", "RegionLoss.*MobileNet-YOLO"),
        ("CPMData", "cpm_transform_param { stride: 8 }", "CPMData.*OpenPose"),
        ("PriorBox", "prior_box_param { denser_prior_boxes: true }", "denser_prior_boxes.*TextBoxes"),
    ],
)
def test_errors_name_what_is_missing(kind, settings, message):
    with pytest.raises(caffelite.ModelError, match=message):
        build(layer("op", kind, "", "y", settings))


def test_nothing_that_exists_is_called_missing():
    assert not [kind for kind in builtin_layer_types() if unsupported.explain_type(kind)]
    for message in caffe_pb2.LayerParameter, caffe_pb2.SolverParameter, caffe_pb2.TransformationParameter:
        assert not [field for field in message.DESCRIPTOR.fields_by_name if unsupported.explain_field(field)]
