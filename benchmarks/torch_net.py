"""A PyTorch module with the layers and weights of a caffelite net, written as a PyTorch user would."""

import torch
from torch import nn
from torch.nn import functional

import caffelite


class LRN(nn.Module):
    """As shifted sums, which torch.compile fuses into one kernel. `nn.LocalResponseNorm` goes through 3-D pooling."""

    def __init__(self, settings):
        super().__init__()
        self.size, self.alpha, self.beta, self.k = settings.local_size, settings.alpha, settings.beta, settings.k

    def forward(self, x):
        squares = functional.pad((x * x).permute(0, 2, 3, 1), (self.size // 2,) * 2).permute(0, 3, 1, 2)
        total = sum(squares[:, at : at + x.shape[1]] for at in range(self.size))
        return x * (self.k + self.alpha / self.size * total) ** -self.beta


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def _pooling(settings):
    if settings.global_pooling:
        return nn.AdaptiveAvgPool2d(1) if settings.pool == settings.AVE else nn.AdaptiveMaxPool2d(1)
    kind = nn.AvgPool2d if settings.pool == settings.AVE else nn.MaxPool2d
    return kind(settings.kernel_size, settings.stride, settings.pad, ceil_mode=settings.stride > 1)


def _module(layer, scale):
    """`scale` is the Scale layer that follows a BatchNorm."""
    param, arrays = layer.layer_param, [torch.from_numpy(blob.data.copy()) for blob in layer.blobs]
    match layer.type:
        case "Convolution":
            settings, (filters, depth, *kernel) = param.convolution_param, arrays[0].shape
            stride, pad = (*settings.stride, 1)[0], (*settings.pad, 0)[0]
            made = nn.Conv2d(
                depth * settings.group, filters, kernel, stride, pad, 1, settings.group, len(arrays) > 1, device="meta"
            )
        case "InnerProduct":
            made = nn.Sequential(nn.Flatten(), nn.Linear(*arrays[0].shape[::-1], len(arrays) > 1, device="meta"))
        case "BatchNorm":
            made = nn.BatchNorm2d(len(arrays[0]), param.batch_norm_param.eps)
            made.running_mean, made.running_var = (total / arrays[2].clamp(min=1) for total in arrays[:2])
            arrays = [torch.from_numpy(blob.data.copy()) for blob in scale.blobs]
        case "ReLU":
            return nn.ReLU(inplace=True)
        case "Pooling":
            return _pooling(param.pooling_param)
        case "LRN":
            return LRN(param.lrn_param)
        case "Dropout":
            return nn.Dropout(param.dropout_param.dropout_ratio)
        case "Eltwise":
            return Apply(torch.add)
        case "Concat":
            return Apply(lambda *parts: torch.cat(parts, 1))
        case "Softmax":
            return nn.Softmax(1)
        case "SoftmaxWithLoss":
            weight = (*param.loss_weight, 1)[0]
            return Apply(lambda scores, labels: weight * functional.cross_entropy(scores.flatten(1), labels))
        case _:
            raise NotImplementedError(f"no PyTorch form of {layer.type}")
    for name, array in zip(("weight", "bias"), arrays):
        setattr(made[1] if isinstance(made, nn.Sequential) else made, name, nn.Parameter(array))
    return made


class TorchNet(nn.Module):
    """Takes the net's inputs, and returns the sum of its outputs: its probabilities, or its weighted losses."""

    def __init__(self, net: caffelite.Net):
        super().__init__()
        self.inputs, self.outputs, self.wiring, self.owners = net.inputs, net.outputs, [], []
        self.steps, same = nn.ModuleList(), {}
        for at, (name, layer) in enumerate(net.layer_dict.items()):
            bottoms = [same.get(blob, blob) for blob in net.bottom_names[name]]
            if layer.type in ("Split", "Scale"):
                same |= dict.fromkeys(net.top_names[name], bottoms[0])
            elif layer.type != "Input":
                self.steps.append(_module(layer, net.layers[min(at + 1, len(net.layers) - 1)]))
                self.wiring.append((bottoms, net.top_names[name][0]))
                self.owners.append(net.layers[at + 1].layer_param.name if layer.type == "BatchNorm" else name)
        last_use = {blob: at for at, (bottoms, _) in enumerate(self.wiring) for blob in bottoms}
        self.finished = [
            [b for b in bottoms if last_use[b] == at and b != top] for at, (bottoms, top) in enumerate(self.wiring)
        ]

    def forward(self, *inputs):
        blobs = dict(zip(self.inputs, inputs))
        for step, (bottoms, top), finished in zip(self.steps, self.wiring, self.finished):
            blobs[top] = step(*[blobs[name] for name in bottoms])
            for name in finished:  # so that eager frees what a hand-written model would
                blobs.pop(name, None)
        results = [blobs[name] for name in self.outputs]
        return sum(results[1:], results[0])

    def gradients(self):
        """By the name and index of caffelite's parameter."""
        return {
            (owner, at): p.grad
            for owner, step in zip(self.owners, self.steps)
            for at, p in enumerate(step.parameters())
        }
