"""A layer with its own settings block, and an engine with a CUDA kernel for it. Only public names are used.

python examples/own_cuda_kernel.py [OUT.onnx]
"""

import functools
import sys
from dataclasses import dataclass

import numpy as np

import caffelite as caffe
from caffelite.extend import ArrayLayer, Kernel, Op, Traits, Unsupported, register_engine, register_kernel


@dataclass(frozen=True)
class Shrink(Op):
    """The settings. Here they serve as the op too."""

    by: float = 0.5


@caffe.register_layer("Shrink", shrink_param=Shrink)
class ShrinkLayer(ArrayLayer):
    """Moves each value towards 0 by `by`, and no further. This plain form runs on NumPy and on CuPy."""

    traits = Traits(bottoms=(1, 1), tops=(1, 1), backward_reads="bottom")

    def reshape(self, bottom, top):
        top[0].reshape(bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data[...] = bottom[0].data - self.xp.clip(bottom[0].data, -self.settings.by, self.settings.by)

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = top[0].diff * (abs(bottom[0].data) > self.settings.by)

    def op(self):
        return self.settings

    def onnx(self, x):
        return x.op("Shrink", lambd=self.settings.by, bias=self.settings.by)


SOURCE = """
extern "C" __global__ void shrink(int count, T by, const T* x, T* y) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) y[i] = x[i] - min(max(x[i], -by), by);
}
extern "C" __global__ void shrink_back(int count, T by, const T* x, const T* dy, T* dx) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) dx[i] = abs(x[i]) > by ? dy[i] : 0;
}
"""

register_engine("MINE", gpu=True, before="CAFFE")


@register_kernel("MINE", Shrink)
class ShrinkKernel(Kernel):
    replayable = True  # its launches neither allocate nor wait, so a CUDA graph can hold them

    def __init__(self, op, setting):
        super().__init__(op, setting)
        if op.by < 0:
            raise Unsupported("it only shrinks")

    def launch(self, name, *arrays):
        import cupy

        count, dtype = arrays[0].size, arrays[0].dtype
        kernel = cupy.RawKernel(f"using T = {'double' if dtype == np.float64 else 'float'};{SOURCE}", name)
        return functools.partial(
            kernel, (-(-count // 256),), (256,), (np.int32(count), dtype.type(self.op.by), *arrays)
        )

    def forward(self, io):
        return [self.launch("shrink", io.read(io.bottom[0].data, self.plain), io.write(io.top[0].data, self.plain))]

    def backward(self, io):
        x, dy = io.read(io.bottom[0].data, self.plain), io.read(io.top[0].diff, self.plain)
        return [self.launch("shrink_back", x, dy, io.write(io.bottom[0].diff, self.plain))]


NET = """
input: "x" input_shape { dim: 64 dim: 8 }
input: "label" input_shape { dim: 64 }
layer { name: "hidden" type: "InnerProduct" bottom: "x" top: "hidden"
        inner_product_param { num_output: 32 weight_filler { type: "xavier" } } }
layer { name: "shrink" type: "Shrink" bottom: "hidden" top: "shrunk" shrink_param { by: 0.25 } }
layer { name: "scores" type: "InnerProduct" bottom: "shrunk" top: "scores"
        inner_product_param { num_output: 2 weight_filler { type: "xavier" } } }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "scores" bottom: "label" top: "loss" }
"""


def main():
    try:
        caffe.set_mode_gpu()
    except caffe.EngineError as reason:
        print(f"No GPU, so the layer's plain form runs: {reason}")
    caffe.set_random_seed(0)
    x = np.random.default_rng(0).standard_normal((64, 8))
    batch = {"x": x, "label": x[:, 0] > x[:, 1]}
    error = caffe.check_gradients(caffe.Net.from_string(NET, caffe.TRAIN, precision="fp64"), batch)
    print(f"gradients agree with finite differences to {error:.0e}")

    net = caffe.Net.from_string(NET, caffe.TRAIN)
    print(f"loss before: {net.forward(**batch)['loss']:.3f}")
    sgd = caffe.SGD(net, learning_rate=0.1, momentum=0.9)
    for _ in range(200):
        sgd.step()
    print(f"loss after: {net.forward()['loss']:.3f}, on {net.engines['shrink']}")
    net.set_engine("shrink", "NUMPY")
    print(f"loss after: {net.forward()['loss']:.3f}, on {net.engines['shrink']}")
    if sys.argv[1:]:
        caffe.export_onnx(net, sys.argv[1], outputs=["scores"])


if __name__ == "__main__":
    main()
