"""Export a fully convolutional net once, and run it on images of any size. Needs the onnx extra."""

import tempfile

import numpy as np
import onnxruntime

import caffelite
from caffelite import layers, params

spec, xavier = caffelite.NetSpec(), {"type": "xavier"}
spec.image = layers.Input(shape={"dim": [1, 3, 32, 32]})
spec.conv = layers.Convolution(spec.image, num_output=8, kernel_size=3, pad=1, weight_filler=xavier)
spec.pool = layers.Pooling(spec.conv, pool=params.Pooling.MAX, kernel_size=2, stride=2)
spec.up = layers.Deconvolution(spec.pool, num_output=2, kernel_size=4, stride=2, weight_filler=xavier)
spec.scores = layers.Crop(spec.up, spec.image, offset=1)

with tempfile.TemporaryDirectory() as folder:
    caffelite.export_onnx(caffelite.Net(spec, caffelite.TEST), f"{folder}/net.onnx", dynamic_size=True)
    session = onnxruntime.InferenceSession(f"{folder}/net.onnx")

for shape in (1, 3, 45, 80), (2, 3, 7, 5):
    print(shape, "gives", session.run(None, {"image": np.ones(shape, np.float32)})[0].shape)
