"""A layer of your own, with a settings block, a learnt parameter and an ONNX form. It runs on the CPU and the GPU.

python examples/own_layer.py [OUT.onnx] [--gpu]
"""

import argparse
from dataclasses import dataclass

import numpy as np

import caffelite as caffe
from caffelite.extend import ArrayLayer, Traits


@dataclass(frozen=True)
class SnakeSettings:
    frequency: float = 1.0  # where learning starts

    def __post_init__(self):
        if self.frequency <= 0:
            raise ValueError(f"frequency is {self.frequency}; it must be above 0")


@caffe.register_layer("Snake", snake_param=SnakeSettings)
class Snake(ArrayLayer):
    """y = x + sin(a x)^2 / a, an activation for periodic data. The frequency a is learnt."""

    traits = Traits(bottoms=(1, 1), tops=(1, 1), backward_reads="bottom")

    def setup(self, bottom, top):
        self.add_param((1,), default=self.settings.frequency)

    def reshape(self, bottom, top):
        top[0].reshape(bottom[0].shape)

    def forward(self, bottom, top):
        x, a = bottom[0].data, self.blobs[0].data
        top[0].data[...] = x + self.xp.sin(a * x) ** 2 / a

    def backward(self, top, propagate_down, bottom):
        x, a, dy, sin = bottom[0].data, self.blobs[0].data, top[0].diff, self.xp.sin
        self.blobs[0].diff[...] += (dy * (x * sin(2 * a * x) - sin(a * x) ** 2 / a) / a).sum()
        bottom[0].diff[...] = dy * (1 + sin(2 * a * x))

    def flops(self, bottom, top):
        return 5 * top[0].count

    def onnx(self, x):
        a = self.blobs[0].data
        sine = (x * a).op("Sin")
        return x + sine * sine / a


NET = """
force_backward: true
input: "x" input_shape { dim: 64 dim: 1 }
input: "target" input_shape { dim: 64 dim: 1 }
layer { name: "snake" type: "Snake" bottom: "x" top: "y" snake_param { frequency: 2 } }
layer { name: "loss" type: "EuclideanLoss" bottom: "y" bottom: "target" top: "loss" }
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", nargs="?")
    parser.add_argument("--gpu", action="store_true")
    options = parser.parse_args()
    if options.gpu:
        caffe.set_mode_gpu()
    x = np.linspace(-2, 2, 64).reshape(64, 1)
    batch = {"x": x, "target": x + np.sin(2.5 * x) ** 2 / 2.5}
    error = caffe.check_gradients(caffe.Net.from_string(NET, caffe.TRAIN, precision="fp64"), batch)
    print(f"gradients agree with finite differences to {error:.0e}")

    net = caffe.Net.from_string(NET, caffe.TRAIN)
    net.forward(**batch)
    sgd = caffe.SGD(net, learning_rate=0.5, momentum=0.5)
    for _ in range(100):
        sgd.step()
    print(f"learnt the frequency {net.params['snake'][0].data[0]:.2f}, on {net.engines['snake']}")
    if options.out:
        print(f"ONNX Runtime agrees to {caffe.export_onnx(net, options.out, outputs=['y']):.0e}")


if __name__ == "__main__":
    main()
