import numpy as np
import pytest

import caffelite

from ..nets import assert_close

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


def exported(net, folder, **options):
    """Returns the model, and a function that runs it on keyword inputs."""
    path = folder / "net.onnx"
    caffelite.export_onnx(net, path, **options)
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, settings)

    def run(**inputs):
        feed = {item.name: np.asarray(inputs[item.name], np.float32) for item in model.graph.input}
        return dict(zip((item.name for item in model.graph.output), session.run(None, feed)))

    return model, run


def assert_agree(net, run, **inputs):
    for name, array in inputs.items():
        net.blobs[name].reshape(np.shape(array))
        net.blobs[name].data[...] = array
    got, want = run(**inputs), net.forward()
    assert [name.partition("@")[0] for name in got] == list(want)
    for array, (name, expected) in zip(got.values(), want.items()):
        assert_close(array, expected, 1e-5, name)
    return want


def dims(item):
    return [axis.dim_param or axis.dim_value or None for axis in item.type.tensor_type.shape.dim]
