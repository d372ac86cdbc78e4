import runpy

import pytest
from google.protobuf import text_format

import caffelite
from caffelite.proto import caffe_pb2

from .nets import ROOT, inputs

FILES = runpy.run_path(str(ROOT / "models/generate.py"))["files"]()

# The published models' numbers of learnt values, in deployment.
WEIGHTS = {
    "alexnet": 60_965_224,
    "googlenet": 6_998_552,
    "vgg16": 138_357_544,
    "resnet50": 25_557_096,
    "mobilenet_v2": 3_505_960,
}


def test_the_files_are_the_generators():
    assert len(FILES) == 3 * len(WEIGHTS)
    assert [name for name, text in FILES.items() if (ROOT / "models" / name).read_text() != text] == []


def parameter_shapes(net):
    return {name: [blob.shape for blob in blobs] for name, blobs in net.params.items()}


@pytest.mark.parametrize("model", WEIGHTS)
def test_training_makes_the_weights_that_deployment_needs(model):
    deployed = caffelite.Net(ROOT / "models" / model / "deploy.prototxt", caffelite.TEST)
    learnt = [blobs for name, blobs in deployed.params.items() if deployed.layer_dict[name].type != "BatchNorm"]
    assert sum(blob.count for blobs in learnt for blob in blobs) == WEIGHTS[model]
    assert deployed.outputs == ["prob"] and deployed.blobs["prob"].count == 1000

    solver = text_format.Parse(FILES[f"{model}/solver.prototxt"], caffe_pb2.SolverParameter())
    definition = text_format.Parse((ROOT / solver.net).read_text(), caffe_pb2.NetParameter())
    size = definition.layer[0].transform_param.crop_size
    del definition.layer[:2]
    for layer in definition.layer:
        if layer.type in ("Convolution", "InnerProduct"):
            settings = layer.convolution_param if layer.type == "Convolution" else layer.inner_product_param
            assert settings.weight_filler.type != "constant"
            settings.ClearField("weight_filler")  # drawing the numbers would take seconds
    training = caffelite.Net.from_string(inputs(data=(1, 3, size, size), label=(1,)) + str(definition), caffelite.TRAIN)
    assert parameter_shapes(deployed).items() <= parameter_shapes(training).items()
    losses = [training.blob_loss_weights[name] for name in training.outputs]
    assert losses == pytest.approx([0.3, 0.3, 1] if model == "googlenet" else [1])
