"""Running one layer on given arrays."""

import numpy as np

import caffelite

from ...nets import assert_close, build, inputs, layer, noise


def one_layer(kind, settings="", tops="y", phase=caffelite.TRAIN, **arrays):
    """A net whose layer "op" has the arrays as its bottoms."""
    shapes = {name: np.shape(array) for name, array in arrays.items()}
    net = build(inputs(**shapes), layer("op", kind, " ".join(arrays), tops, settings), phase=phase)
    for name, array in arrays.items():
        net.blobs[name].data[...] = array
    return net


def output(kind, settings="", **arrays):
    return one_layer(kind, settings, **arrays).forward()["y"]


def zeros(**shapes):
    return {name: np.zeros(shape) for name, shape in shapes.items()}


def assert_matches_pytorch(torch, net, function, learnt=None):
    """`function` takes the bottoms and then the parameters, in float64. Compares "y", and the gradients."""
    blobs = [*(net.blobs[name] for name in net.inputs), *net.params.get("op", ())]
    tensors = [torch.tensor(blob.data, dtype=torch.float64, requires_grad=True) for blob in blobs]
    want = function(*tensors)
    assert_close(net.forward()["y"], want.detach().numpy(), what="y")
    net.blobs["y"].diff[...] = gradient = noise(*want.shape, seed=9)
    want.backward(torch.tensor(gradient, dtype=torch.float64))
    net.backward()
    for at, (blob, tensor) in enumerate(zip(blobs, tensors)):
        has_gradient = tensor.grad is not None and (learnt is None or at < learnt)
        assert_close(blob.diff, tensor.grad.numpy() if has_gradient else np.zeros(blob.shape), what=f"gradient {at}")
