"""Each job of the softmax benchmark, as caffelite and as its peers run it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

import caffelite

ACTIVATIONS = ["softmax forward", "softmax backward", "log-softmax forward", "log-softmax backward"]
LOSSES = ["SoftmaxWithLoss", "LogSoftmax + KLDivLoss"]

# The blobs that each job cannot avoid reading or writing. A loss is timed forward plus backward.
BLOBS_MOVED = dict(zip(ACTIVATIONS + LOSSES, [2, 3, 2, 3, 3, 5]))


class Ours(NamedTuple):
    call: Callable[[], None]
    results: Callable[[], list[torch.Tensor]]


@dataclass
class Problem:
    """`function(*tensors)` is the job in PyTorch, and returns a list of results."""

    job: str
    x: torch.Tensor
    tensors: list[torch.Tensor]

    @classmethod
    def random(cls, job, shape, dtype, device):
        shape = shape[:2] if shape[2] == 1 else shape
        torch.manual_seed(0)
        x, other = (torch.randn(shape, device=device).to(dtype) for _ in range(2))
        if job == "SoftmaxWithLoss":
            return cls(job, x, [x, torch.randint(shape[1], shape[:1] + shape[2:], device=device)])
        if job in LOSSES:
            return cls(job, x, [x, torch.softmax(other, 1)])
        problem = cls(job, x, [x])
        return problem if "forward" in job else cls(job, x, [problem.activation(x, 1), other])

    @property
    def activation(self):
        return torch.log_softmax if "log" in self.job else torch.softmax

    def eager(self, *tensors, **out):
        if "forward" in self.job:
            return [self.activation(tensors[0], 1, **out)]
        if "backward" in self.job:
            backward = torch._log_softmax_backward_data if "log" in self.job else torch._softmax_backward_data
            out = {"grad_input" if "log" not in self.job else "out": tensor for tensor in out.values()}
            return [backward(tensors[1], tensors[0], 1, tensors[0].dtype, **out)]
        return _with_gradient(self._loss, *tensors)

    def compiled(self):
        torch._dynamo.reset()
        if self.job in LOSSES:
            loss = torch.compile(self._loss, dynamic=False)
            return lambda *tensors: _with_gradient(loss, *tensors)
        return torch.compile(self.eager, dynamic=False)

    def _loss(self, x, targets):
        if self.job == "SoftmaxWithLoss":
            return F.cross_entropy(x, targets)
        return F.kl_div(torch.log_softmax(x, 1), targets, reduction="sum") / (x.numel() // x.shape[1])

    def net(self, engine):
        precision = {torch.float32: "fp32", torch.bfloat16: "bf16"}[self.x.dtype]
        net = caffelite.Net.from_string(self._prototxt(), precision=precision, keep=["x"])
        net.set_engine("op", engine)
        return net

    def ours(self, net):
        """`net` may have been made for the same job on another shape."""
        net.blobs["features"].reshape(*self.x.shape)
        net.blobs["t"].reshape(*self.tensors[-1].shape)
        net.reshape()
        first = list(net.layer_dict)[2]
        forward, backward = partial(net.forward_pass, start=first), partial(net.backward_pass, end=first)

        def view(name, field):
            return torch.from_dlpack(getattr(net.blobs[name], f"gpu_{field}" if self.x.is_cuda else field))

        view("x", "data").copy_(self.x)
        if self.job in LOSSES:
            view("t", "data").copy_(self.tensors[1])
            return Ours(lambda: (forward(), backward()), lambda: [view("y", "data"), view("x", "diff")])
        if "forward" in self.job:
            return Ours(forward, lambda: [view("y", "data")])
        view("y", "data").copy_(self.tensors[0])
        view("y", "diff").copy_(self.tensors[1])
        return Ours(backward, lambda: [view("x", "diff")])

    def _prototxt(self):
        """The Scale layer never runs. It stands for a model, which needs x's gradient but not the targets'."""
        layers = {
            "SoftmaxWithLoss": 'layer { name: "op" type: "SoftmaxWithLoss" bottom: "x" bottom: "t" top: "y" }',
            "LogSoftmax + KLDivLoss": """
                layer { name: "log" type: "LogSoftmax" bottom: "x" top: "log_p" }
                layer { name: "op" type: "KLDivLoss" bottom: "log_p" bottom: "t" top: "y" }""",
        }
        kind = "LogSoftmax" if "log" in self.job else "Softmax"
        activation = f'force_backward: true layer {{ name: "op" type: "{kind}" bottom: "x" top: "y" }}'
        return f"""
            input: "features" input_shape {{ dim: {list(self.x.shape)} }}
            input: "t" input_shape {{ dim: {list(self.tensors[-1].shape)} }}
            layer {{ name: "model" type: "Scale" bottom: "features" top: "x" scale_param {{ num_axes: 0 }} }}
            {layers.get(self.job, activation)}"""


def _with_gradient(loss, x, targets):
    x = x.detach().requires_grad_()
    value = loss(x, targets)
    return [value.detach(), *torch.autograd.grad(value, x)]
