"""Pictures with boxes, written without the code under test, and nets that read them."""

import numpy as np

import caffelite
from caffelite.proto import caffe_pb2

from ..nets import build, layer
from .sets import datum, write_records

SAMPLERS = "batch_sampler { max_sample: 1 max_trials: 1 }" + "".join(
    "batch_sampler { sampler { min_scale: 0.3 min_aspect_ratio: 0.5 max_aspect_ratio: 2 }"
    f" sample_constraint {{ min_jaccard_overlap: {overlap} }} max_sample: 1 max_trials: 50 }}"
    for overlap in (0.1, 0.5)
)
DISTORTION = """distort_param { brightness_prob: 0.5 brightness_delta: 32 hue_prob: 0.5 hue_delta: 18
    contrast_prob: 0.5 contrast_lower: 0.5 contrast_upper: 1.5
    saturation_prob: 0.5 saturation_lower: 0.5 saturation_upper: 1.5 random_order_prob: 0.5 }"""
MODES = "LINEAR", "AREA", "NEAREST", "CUBIC", "LANCZOS4"


def resizing(height, width, *modes, more=""):
    return f"resize_param {{ height: {height} width: {width} interp_mode: [{', '.join(modes or MODES)}] {more} }}"


def record(image, boxes, encoded=True):
    """Each box is a class and corners in pixels."""
    message = caffe_pb2.AnnotatedDatum(type="BBOX", datum=caffe_pb2.Datum.FromString(datum(image, -1, encoded)))
    for label, *corners in boxes:
        fractions = np.divide(corners, image.shape[:0:-1] * 2).tolist()
        box = dict(zip(("xmin", "ymin", "xmax", "ymax"), fractions))
        message.annotation_group.add(group_label=label).annotation.add(bbox=box)
    return message.SerializeToString()


def write_scenes(count=5, seed=0):
    """On black, the object of class k is a bright rectangle in channel k - 1."""
    random, records = np.random.default_rng(seed), []
    for _ in range(count):
        image, boxes = np.zeros((3, *random.integers(40, 70, 2)), np.uint8), []
        for channel in range(3):
            (left, top), (width, height) = random.integers(0, 20, 2), random.integers(12, 21, 2)
            image[channel, top : top + height, left : left + width] = 255
            boxes.append((channel + 1, left, top, left + width, top + height))
        records.append(record(image, boxes))
    write_records(records)


def annotated_layer(batch, transform="", own=""):
    source = f'data_param {{ source: "db" backend: LMDB batch_size: {batch} }}'
    return layer(
        "feed",
        "AnnotatedData",
        "",
        "x label",
        f"{source} transform_param {{ {transform} }} annotated_data_param {{ {own} }}",
    )


def annotated(batch, transform="", own="", seed=0, phase=caffelite.TRAIN, **options):
    caffelite.set_random_seed(seed)
    return build(annotated_layer(batch, transform, own), phase=phase, **options)


def samples(net, batches=1):
    """Each picture, with its rows of the label less their first column."""
    found = []
    for _ in range(batches):
        tops = net.forward()
        rows = tops["label"][0, 0]
        found += [(picture.copy(), rows[rows[:, 0] == at, 1:]) for at, picture in enumerate(tops["x"])]
    return found
