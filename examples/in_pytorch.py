"""A Caffe net in a PyTorch program: as a backbone that trains, and as a perceptual loss. Needs PyTorch."""

import torch

import caffelite
from caffelite import layers, params
from caffelite.torch import Module

spec, xavier = caffelite.NetSpec(), {"type": "xavier"}
spec.image = layers.Input(shape={"dim": [1, 3, 16, 16]})
spec.conv = layers.Convolution(spec.image, num_output=8, kernel_size=3, weight_filler=xavier)
spec.relu = layers.ReLU(spec.conv, in_place=True)
spec.pool = layers.Pooling(spec.relu, pool=params.Pooling.MAX, kernel_size=2, stride=2)
net = caffelite.Net(spec, caffelite.TRAIN)  # or Net("deploy.prototxt", weights="trained.caffemodel")


def minimise(title, tensors, loss):
    optimiser, first = torch.optim.Adam(tensors, 0.05), loss().item()
    for _ in range(30):
        optimiser.zero_grad()
        loss().backward()
        optimiser.step()
    print(f"{title} fell from {first:.3f} to {loss().item():.3f}")


images, labels = torch.randn(8, 3, 16, 16), torch.arange(8) % 4
model = torch.nn.Sequential(Module(net), torch.nn.Flatten(), torch.nn.Linear(8 * 7 * 7, 4))
minimise("The classifier's loss", model.parameters(), lambda: torch.nn.functional.cross_entropy(model(images), labels))
# The optimiser has written the net's own weights, so net.save(path) would store them.

features = Module(net, outputs="conv").eval().requires_grad_(False)
picture = torch.randn(1, 3, 16, 16, requires_grad=True)
minimise("The perceptual loss", [picture], lambda: (features(picture) - features(images[:1])).square().mean())
