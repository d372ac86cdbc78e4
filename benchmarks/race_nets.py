"""The nets of the GPU race, from `models/`, with weights from their fillers and inputs on the device."""

import statistics
import time
from pathlib import Path

import numpy as np
from google.protobuf import text_format

import caffelite
from caffelite.proto import caffe_pb2

MODELS = Path(__file__).parent.parent / "models"
NETS = "alexnet", "googlenet", "vgg16", "resnet50", "mobilenet_v2"
JOBS = {"infer-1": 1, "infer-128": 128, "train-128": 128}
RATES = 1e-4, 0.9, 1e-4  # learning rate, momentum and weight decay


def _text(name, batch, training, dropout=True):
    deploy = text_format.Parse((MODELS / name / "deploy.prototxt").read_text(), caffe_pb2.NetParameter())
    feed = deploy.layer[0]
    feed.input_param.shape[0].dim[0] = batch
    if not training:
        return str(deploy)
    feed.top.append("label")
    feed.input_param.shape.add(dim=[batch])
    layers = text_format.Parse((MODELS / name / "train_val.prototxt").read_text(), caffe_pb2.NetParameter()).layer
    left_out = ("Data", "Accuracy") + ("Dropout",) * (not dropout)
    return str(caffe_pb2.NetParameter(layer=[feed, *(each for each in layers if each.type not in left_out)]))


def pictures(net):
    random, blobs = np.random.default_rng(0), [net.blobs[name] for name in net.inputs]
    return [random.standard_normal(blobs[0].shape, np.float32), random.integers(1000, size=blobs[0].num)][: len(blobs)]


def weights(name):
    """A small net that holds them. One pass gives BatchNorm its statistics."""
    caffelite.set_random_seed(0)
    net = caffelite.Net.from_string(_text(name, 4, training=True), caffelite.TRAIN, keep=(), deterministic=True)
    for layer in net.layers:
        # With half of all ReLUs off, a fresh BatchNorm net is chaotic: rounding alone changes its gradient by 100%.
        if layer.type == "Scale":
            layer.blobs[1].data[...] = 1
    if any(layer.type == "BatchNorm" for layer in net.layers):
        net.forward(**dict(zip(net.inputs, pictures(net))))
    return {layer: [blob.data.copy() for blob in blobs] for layer, blobs in net.params.items()}


def build(name, job, precision, values, dropout=True):
    training = job.startswith("train")
    prototxt = text_format.Parse(_text(name, JOBS[job], training, dropout), caffe_pb2.NetParameter())
    for layer in prototxt.layer:  # the values replace them anyway
        for settings in layer.convolution_param, layer.inner_product_param:
            if settings.HasField("weight_filler"):
                settings.ClearField("weight_filler")
    net = caffelite.Net.from_string(
        str(prototxt), caffelite.TRAIN if training else caffelite.TEST, precision=precision, keep=()
    )
    for layer, blobs in net.params.items():
        for blob, array in zip(blobs, values[layer]):
            blob.data[...] = array
    for blob, array in zip(net.inputs, pictures(net)):
        net.blobs[blob].data[...] = array
    return net


def step_of(net, job):
    return caffelite.SGD(net, *RATES).step if job.startswith("train") else net.forward_pass


def milliseconds(step, wait, seconds=0.3):
    """The median of five runs of as many steps as fill the time, after four that warm up."""
    for _ in range(3):
        step()

    def run(count):
        wait()
        start = time.perf_counter()
        for _ in range(count):
            step()
        wait()
        return 1000 * (time.perf_counter() - start) / count

    count = max(1, min(100, round(200 * seconds / run(1))))
    return statistics.median(run(count) for _ in range(5))
