"""Layers and fields of Caffe's forks that we know of but lack, so that an error can say what is missing."""

# Each row is what the layers are, and their types. After a colon come the fields that only that type uses.
_LAYERS = {
    "a training layer of MobileNet-YOLO, eric612's fork": (
        "Yolov3: yolov3_param",
        "RegionLoss: region_loss_param",
        "YoloSeg",
        "AssistedExcitation",
        "LaneData",
        "SegmentationEvaluate",
    ),
    "a layer of DeepLab's and PSPNet's forks": (
        "MatWrite: mat_write_param",
        "MatRead: mat_read_param",
        "DenseCRF: dense_crf_param",
    ),
    "a layer of NVCaffe, NVIDIA's fork": (
        "DetectNetTransformation: detectnet_groundtruth_param detectnet_augmentation_param",
        "TRT: trt_param",
    ),
    "a data layer of yjxiong's and SSD's forks": ("VideoData: video_data_param",),
    "a data layer of OpenPose's training fork": ("CPMData: cpm_transform_param",),
    "a layer of CRF-RNN's fork": ("MultiStageMeanfield: multi_stage_meanfield_param", "MULTI_STAGE_MEANFIELD"),
    "a layer of ChWick's fork, whose bottoms and blank are not those of CtcLoss": ("CTCLoss",),
    "a layer of the caffe_ocr fork": ("DenseBlock: denseblock_param",),
    "the locally connected layer of a patch that BVLC never merged": ("Local: local_param", "LOCAL"),
    "a layer of the fork that its model's author keeps": (
        "ImageFloatData",
        "Noise",
        "WeightEuclideanLoss",
        "DiceCoefLoss",
        "SeLu",
        "SeLuDropout",
    ),
    "a mark for Netscope's drawings, and no Caffe can run it": ("implicit",),
}

# Fields that a fork adds to the solver, or to a layer that we do have.
_FIELDS = {
    "the PriorBox and DetectionOutput layers of the TextBoxes++ fork": "denser_prior_boxes use_polygon",
    "the data layers of NVCaffe, NVIDIA's fork": (
        "allow_upscale img_rand_resize_lower img_rand_resize_upper "
        "horizontal_stretch_lower horizontal_stretch_upper vertical_stretch_lower vertical_stretch_upper"
    ),
    "the solver of NVCaffe, NVIDIA's fork": (
        "momentum_policy max_momentum momentum_power weight_decay_policy weight_decay_power"
    ),
    "the solver of MyCaffe": "custom_trainer custom_trainer_properties output_average_results",
    "the data layers of MyCaffe": "use_imagedb_mean use_image_mean force_positive_range_max",
    "the solver of MobileNet-YOLO, eric612's fork": "stagelr stageiter",
}

_ENTRIES = [(what, *entry.partition(":")[::2]) for what, entries in _LAYERS.items() for entry in entries]


def explain_type(type_name: str) -> str:
    """A sentence on a layer type that we lack, or "" if we know nothing of it."""
    found = (what for what, name, _ in _ENTRIES if name == type_name)
    return next((f"caffelite has no {type_name!r} layer: it is {what}" for what in found), "")


def explain_field(field_name: str) -> str:
    """The same for a field. The parser meets it before anything looks at its layer's type."""
    for _, type_name, fields in _ENTRIES:
        if field_name in fields.split():
            return f"It goes with {type_name}, and {explain_type(type_name)}"
    found = (owner for owner, fields in _FIELDS.items() if field_name in fields.split())
    return next((f"It is a setting of {owner}, which caffelite does not support" for owner in found), "")
