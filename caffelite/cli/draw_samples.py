"""`caffelite draw_samples`: a sheet of what a data layer gives the net, with the boxes, label maps or labels."""

import argparse
import os
from typing import Any

import numpy as np

from ..data.detection.label_maps import read_label_map
from ..data.images import ENCODINGS, encode_image, extension_of
from ..data.transform import read_mean
from ..devices.formats import Array
from ..errors import ModelError, did_you_mean
from ..net import Net, build_net
from ..net.recipe import Options
from ..net.subnet import Rewritten
from ..process.files import write_file
from ..process.glog import command_log
from ..process.randomness import set_random_seed
from ..proto import caffe_pb2
from ..proto.schema import enum_name
from ..proto.text import Prototxt, read_prototxt
from ..proto.upgrade import upgrade
from ..reports.sheet import Sample, samples_of, sheet
from .flags import Parser
from .inspecting import refuse_to_overwrite
from .options import commas, positive_count, serve_python_layers, start_log
from .stand_ins import data_layers, written_layers

_MOST_SAMPLES = 400


def configure(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help="the net's prototxt")
    parser.add_argument("picture", metavar="OUT", help="a .png or .jpg file to write")
    parser.flag("phase", type=str.upper, choices=("TRAIN", "TEST"), default="TRAIN", help="TRAIN by default")
    parser.flag("layer", metavar="NAME", help="the data layer; by default the first")
    parser.flag("count", type=positive_count, default=16, metavar="N", help="how many samples; 16 by default")
    parser.flag("seed", type=int, default=0, metavar="N", help="for the order and the augmentation; 0 by default")
    parser.flag("label_map_file", metavar="FILE", help="the classes' names; by default the layer's own label map")
    parser.flag("level", type=int, help="the net's level")
    parser.flag("stage", type=commas, default=[], metavar="A[,B]", help="the net's stages")
    parser.switch("allow_python", "--noallow_python refuses Python layers and plugins", default=True)
    parser.set_defaults(minloglevel=1, log_dir=None)


def _chosen_layer(prototxt: Prototxt, options: argparse.Namespace, phase: int) -> Any:
    layers = data_layers(written_layers(prototxt, options, phase))
    if found := [layer for layer in layers if options.layer in (None, layer.name)]:
        return found[0]
    named = f" {options.layer!r}{did_you_mean(options.layer, [each.name for each in layers])}" if options.layer else ""
    raise ModelError(f"{options.model}: in the {options.phase} phase it has no data layer{named}")


def _net_of(prototxt: Prototxt, layer: Any, options: argparse.Namespace, phase: int) -> Net:
    """That layer alone. A mean image gives way to its average, which can be added back without knowing the crops."""
    place = prototxt.place(next(at for at, each in enumerate(prototxt.net.layer) if each == layer))
    if (settings := layer.transform_param).HasField("mean_file"):
        average = read_mean(settings).mean((1, 2)).tolist()
        settings.mean_value[:] = average[:: -1 if enum_name(settings, "color_order") == "RGB" else 1]
        settings.ClearField("mean_file")
    if settings.HasField("resize_param"):
        settings.resize_param.ClearField("height_scale")  # which would put the corners in other units
    prototxt.net.ClearField("layer")
    prototxt.net.layer.append(layer)
    alone = Rewritten(prototxt.net, options.model, [0], [place])
    return build_net(alone, Options(phase, options.level, options.stage, "fp32", None, options.allow_python))


def _pictures(data: Array, layer: Any) -> Array:
    """A batch as RGB bytes, without its mean and scale. What does not then look like bytes is stretched to fit."""
    if data.ndim not in (3, 4) or not data.size:
        raise ModelError(f"layer {layer.name!r}: its first top has shape {data.shape}, which is not one of pictures")
    settings = layer.transform_param
    values = np.nan_to_num(data.reshape(len(data), -1, *data.shape[-2:]), posinf=0, neginf=0).astype(np.float64)
    values = values / (settings.scale or 1) + np.resize(read_mean(settings), (values.shape[1], 1, 1))
    low, high = values.min(), values.max()
    if low < -1 or high > 256 or high < 1.5:
        values = (values - low) * (255 / (high - low or 1))
    order = (
        [0, 0, 0] if values.shape[1] < 3 else [0, 1, 2] if enum_name(settings, "color_order") == "RGB" else [2, 1, 0]
    )
    return np.rint(values[:, order]).clip(0, 255).astype(np.uint8).transpose(0, 2, 3, 1)


@command_log()
def run(options: argparse.Namespace) -> None:
    start_log(options)
    serve_python_layers(options)
    if (extension := extension_of(options.picture)) not in ENCODINGS:
        raise ModelError(f"{options.picture}: name a file that ends in .png or .jpg")
    if options.count > _MOST_SAMPLES:
        raise ModelError(f"--count is {options.count}; the limit is {_MOST_SAMPLES}")
    refuse_to_overwrite(options.picture, options.model)
    prototxt, phase = read_prototxt(options.model, options.allow_python), caffe_pb2.Phase.Value(options.phase)
    upgrade(prototxt)
    layer = _chosen_layer(prototxt, options, phase)
    own = layer.annotated_data_param.label_map_file
    path = options.label_map_file or (os.path.exists(own) and own)
    names = {item.label: item.display_name or item.name for item in read_label_map(path)} if path else {}
    set_random_seed(options.seed)
    net = _net_of(prototxt, layer, options, phase)
    samples: list[Sample] = []
    while len(samples) < options.count:
        net.forward_pass()
        data = net.blobs[layer.top[0]].data
        labels = np.array(net.blobs[layer.top[1]].data) if len(layer.top) > 1 else None
        pictures = _pictures(data, layer)
        rows = labels is not None and labels.ndim == 4 and labels.shape[:2] + labels.shape[3:] == (1, 1, 8)
        samples += samples_of(pictures, labels, rows and (net.layers[0].type == "AnnotatedData" or len(data) > 1))
    page = sheet(samples[: options.count], names)
    write_file(options.picture, encode_image(page.transpose(2, 0, 1)[::-1], extension))
