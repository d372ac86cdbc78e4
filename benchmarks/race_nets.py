"""The nets of the GPU race: those in `models/`, with weights from their fillers, and those in a zoo."""

import statistics
import time
from pathlib import Path

import numpy as np
from google.protobuf import text_format
from zoo_model import ZooModel

import caffelite
from caffelite.proto import caffe_pb2

MODELS = Path(__file__).parent.parent / "models"
NETS = "alexnet", "googlenet", "vgg16", "resnet50", "mobilenet_v2"
JOBS = {"infer-1": 1, "infer-128": 128, "train-128": 128, "zoo-1": 1}
RATES = 1e-4, 0.9, 1e-4  # learning rate, momentum and weight decay


def _parsed(path):
    return text_format.Parse(path.read_text(), caffe_pb2.NetParameter())


def _prototxt(name, batch, training):
    deploy = _parsed(MODELS / name / "deploy.prototxt")
    feed = deploy.layer[0]
    feed.input_param.shape[0].dim[0] = batch
    if not training:
        return deploy
    feed.top.append("label")
    feed.input_param.shape.add(dim=[batch])
    layers = _parsed(MODELS / name / "train_val.prototxt").layer
    return caffe_pb2.NetParameter(layer=[feed, *(each for each in layers if each.type not in ("Data", "Accuracy"))])


def _pictures(batch, net):
    random, shape = np.random.default_rng(0), (batch, *net.blobs[net.inputs[0]].shape[1:])
    return dict(zip(net.inputs, (random.standard_normal(shape, np.float32), random.integers(1000, size=batch))))


class Model:
    """One net for one job: its prototxt, and the arrays of its `weights` and `inputs` by name."""

    def __init__(self, name, job, zoo=None):
        self.batch, self.training, self.in_zoo = JOBS[job], job.startswith("train"), job.startswith("zoo")
        if self.in_zoo:
            self._from_zoo(ZooModel(zoo, name))
        else:
            self._from_models(name)
        self.detects = any(layer.type == "DetectionOutput" for layer in self._prototxt.layer)

    def _from_models(self, name):
        """One pass over a small batch gives BatchNorm its statistics."""
        caffelite.set_random_seed(0)
        text = str(_prototxt(name, 4, training=True))
        net = caffelite.Net.from_string(text, caffelite.TRAIN, keep=(), deterministic=True)
        for layer in net.layers:
            # With half of all ReLUs off, a fresh BatchNorm net is chaotic: rounding changes its gradient by 100%.
            if layer.type == "Scale":
                layer.blobs[1].data[...] = 1
        if any(layer.type == "BatchNorm" for layer in net.layers):
            net.forward(**_pictures(4, net))
        self.weights = {layer: [blob.data.copy() for blob in blobs] for layer, blobs in net.params.items()}
        self.inputs = dict(list(_pictures(self.batch, net).items())[: 1 + self.training])
        self._prototxt = _prototxt(name, self.batch, self.training)

    def _from_zoo(self, source):
        self._prototxt, self.weights, self.inputs = _parsed(source.prototxt), {}, {}
        net = self.build("fp32")
        self.weights = source.weights(net)
        self.inputs = {name: np.zeros(net.blobs[name].shape, np.float32) for name in net.inputs} | source.inputs()

    def build(self, precision, keep=(), without=("DetectionOutput",)):
        """PyTorch has no DetectionOutput, so by default the net ends before it. The inputs are in place."""
        prototxt = caffe_pb2.NetParameter()
        prototxt.CopyFrom(self._prototxt)
        for layer in [layer for layer in prototxt.layer if layer.type in (*without, "Silence")]:
            prototxt.layer.remove(layer)
        for layer in *prototxt.layer, *prototxt.layers:  # the weights replace them anyway
            for settings in layer.convolution_param, layer.inner_product_param:
                if settings.HasField("weight_filler"):
                    settings.ClearField("weight_filler")
        phase = caffelite.TRAIN if self.training else caffelite.TEST
        net = caffelite.Net.from_string(str(prototxt), phase, precision=precision, keep=keep)
        for layer, blobs in net.params.items() if self.weights else ():
            for blob, array in zip(blobs, self.weights[layer]):
                blob.data[...] = array
        for name, array in self.inputs.items():
            net.blobs[name].reshape(*array.shape)
            net.blobs[name].data[...] = array
        net.reshape()
        return net


def milliseconds(step, wait, seconds=0.06):
    """The median of five runs of as many steps as fill the time, or of three long steps. The step is warm."""

    def run(count):
        wait()
        start = time.perf_counter()
        for _ in range(count):
            step()
        wait()
        return 1000 * (time.perf_counter() - start) / count

    once = run(1)
    count = max(2, min(100, round(200 * seconds / once)))
    return statistics.median([run(count) for _ in range(5)] if once < 200 * seconds else [run(1) for _ in range(3)])
