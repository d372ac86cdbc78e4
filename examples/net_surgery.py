"""Turn a classifier's InnerProducts into Convolutions, so that one pass classifies every window of a larger picture.

python examples/net_surgery.py [DEPLOY.prototxt WEIGHTS.caffemodel PICTURE]

It suits nets such as AlexNet and VGG-16, which have no Flatten, Reshape or global pooling.
"""

import tempfile

import numpy as np
import toy
from google.protobuf import text_format

import caffelite as caffe
from caffelite.proto import caffe_pb2

options = toy.parser(__doc__, "model", "weights", "picture").parse_args()
if options.gpu:
    caffe.set_mode_gpu()

with tempfile.TemporaryDirectory() as folder:
    given = options.model, options.weights, options.picture
    model, weights, picture = toy.files(given, folder, "deploy.prototxt", "digits.caffemodel", "2719.png")
    net = caffe.Net(model, caffe.TEST, weights=weights)
    spec = text_format.Parse(model.read_text(encoding="utf-8-sig"), caffe_pb2.NetParameter())
    bgr = caffe.io.load_image(picture)[..., ::-1] * 255
    image = ((bgr - options.mean) * options.scale).transpose(2, 0, 1)[np.newaxis]

# Edit the prototxt: each new filter covers all that the old layer saw.
for layer in spec.layer:
    if layer.type == "InnerProduct":
        old, new = layer.inner_product_param, layer.convolution_param
        new.num_output, new.bias_term = old.num_output, old.bias_term
        new.kernel_h, new.kernel_w = net.blobs[layer.bottom[0]].shape[2:] or (1, 1)
        layer.type = "Convolution"
        layer.ClearField("inner_product_param")
dense = caffe.Net.from_string(str(spec), caffe.TEST)

# Move the weights: the same numbers in the same order, in another shape.
for name, blobs in net.params.items():
    for old, new in zip(blobs, dense.params[name]):
        new.data[...] = old.data.reshape(new.shape)
        if old.shape != new.shape:
            print(f"{name}: {old.shape} -> {new.shape}")


def run(net, image):
    net.blobs[net.inputs[0]].reshape(*image.shape)
    return net.forward(**{net.inputs[0]: image})[net.outputs[0]][0]


*_, height, width = net.blobs[net.inputs[0]].shape
window = image[..., :height, :width]
print(f"on one window the nets differ by {abs(run(net, window) - run(dense, window).ravel()).max():.0e}")
print(f"the best class in each window of {picture.name}:")
for row in run(dense, image).argmax(axis=0):
    print(*row)
