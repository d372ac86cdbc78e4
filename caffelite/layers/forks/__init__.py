"""Layers from forks of Caffe that published models use. Importing this registers them."""

from . import (  # noqa: F401
    activations,
    axpy,
    bn,
    continuation,
    ctc,
    depthwise,
    detection_output,
    interp,
    normalize,
    prior_box,
    proposal,
    rearrange,
    roi_pooling,
    smooth_l1_loss,
    upsample,
    yolo_output,
)
