"""A PyTorch module with the layers and weights of a caffelite net, written as a PyTorch user would."""

import torch
from torch import fx, nn
from torch.nn import functional

import caffelite
from caffelite import ops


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


class Scale(nn.Module):
    def forward(self, x):
        y = x * self.weight.view(-1, 1, 1)
        return y + self.bias.view(-1, 1, 1) if hasattr(self, "bias") else y


class Normalize(Scale):
    def forward(self, x):
        return super().forward(functional.normalize(x))


class ROIPooling(nn.Module):
    """As masked maxima down and then across, since PyTorch has none of its own. For one picture."""

    def __init__(self, settings):
        super().__init__()
        self.bins, self.scale = (settings.pooled_h, settings.pooled_w), settings.spatial_scale

    def _inside(self, first, last, bins, size):
        """No division: on a GPU PyTorch multiplies by the reciprocal, which moves edges that are whole numbers."""
        edges = torch.arange(bins + 1, device=first.device) * (last - first + 1).clamp(min=1)[:, None]
        places = (torch.arange(size, device=first.device) - first[:, None, None]) * bins
        return (places + bins > edges[:, :-1, None]) & (places < edges[:, 1:, None])

    def forward(self, x, rois):
        left, top, right, bottom = (rois[:, 1:].float() * self.scale + 0.5).floor().unbind(1)
        down = self._inside(top, bottom, self.bins[0], x.shape[2])[:, None, :, :, None]
        across = self._inside(left, right, self.bins[1], x.shape[3])[:, None, None]
        rows = torch.where(down, x[:, :, None], -torch.inf).amax(3)
        return torch.where(across, rows[:, :, :, None], -torch.inf).amax(4).nan_to_num(neginf=0)


def _pooling(op):
    window = op.window
    if window.kernel == window.input and window.output == (1, 1):
        return nn.AdaptiveAvgPool2d(1) if op.method == "AVE" else nn.AdaptiveMaxPool2d(1)
    axes = zip(window.input, window.kernel, window.pad, window.stride)
    rounds_up = window.output != tuple((size + 2 * pad - kernel) // stride + 1 for size, kernel, pad, stride in axes)
    kind = nn.AvgPool2d if op.method == "AVE" else nn.MaxPool2d
    return kind(window.kernel, window.stride, window.pad, ceil_mode=rounds_up)


def _convolution(op):
    window, kind = op.window, nn.ConvTranspose2d if op.transposed else nn.Conv2d
    sizes = (op.filters, op.channels) if op.transposed else (op.channels, op.filters)
    settings = {"dilation": window.dilation, "groups": op.groups, "bias": op.biased, "device": "meta"}
    return kind(*sizes, window.kernel, window.stride, window.pad, **settings)


def _without_weights(node):
    param, shape = node.param, node.top[0].shape
    match node.type:
        case "ReLU":
            slope = param.relu_param.negative_slope
            return nn.LeakyReLU(slope, inplace=True) if slope else nn.ReLU(inplace=True)
        case "Sigmoid":
            return nn.Sigmoid()
        case "Pooling":
            return _pooling(node.op())
        case "ROIPooling":
            return ROIPooling(param.roi_pooling_param)
        case "LRN":
            return LRN(param.lrn_param)
        case "Dropout":
            return nn.Dropout(param.dropout_param.dropout_ratio)
        case "Eltwise" if node.op() == ops.Sum((1, 1)):
            return Apply(torch.add)
        case "Axpy":
            return Apply(lambda factor, x, y: factor * x + y)
        case "Concat":
            axis = node.op().axis
            return Apply(lambda *parts: torch.cat(parts, axis))
        case "Flatten" | "Reshape":
            return Apply(lambda x: x.reshape(shape))
        case "Permute":
            order = node.layer.order
            return Apply(lambda x: x.permute(order))
        case "ShuffleChannel":
            groups = node.op().groups
            return Apply(lambda x: x.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2))
        case "Crop" if param.crop_param.axis == 2:
            down, across = (list(param.crop_param.offset) * 2 or [0, 0])[:2]
            return Apply(lambda x, _: x[:, :, down : down + shape[2], across : across + shape[3]])
        case "Interp":
            return Apply(lambda x, *_: functional.interpolate(x, shape[2:], mode="bilinear", align_corners=True))
        case "Softmax":
            return nn.Softmax(node.op().axis)
        case "SoftmaxWithLoss":
            weight = (*param.loss_weight, 1)[0]
            return Apply(lambda scores, labels: weight * functional.cross_entropy(scores.flatten(1), labels))
    raise NotImplementedError(f"no PyTorch form of {node.type}")


def _arrays(node):
    return [torch.from_numpy(blob.data.copy()) for blob in node.layer.blobs]


def _module(node, scale):
    """`scale` is the Scale layer that belongs to a BatchNorm, if any does."""
    arrays = _arrays(node)
    match node.op():
        case ops.Conv() as op:
            made = _convolution(op)
        case ops.Gemm() as op:
            made = nn.Sequential(nn.Flatten(), nn.Linear(op.inputs, op.outputs, op.biased, device="meta"))
        case ops.Norm() as op:
            made = nn.BatchNorm2d(len(arrays[0]), op.epsilon, affine=scale is not None)
            made.running_mean, made.running_var = (total / arrays[2].clamp(min=1) for total in arrays[:2])
            arrays = _arrays(scale) if scale else []
        case _ if node.type in ("Scale", "Normalize"):
            made = Scale() if node.type == "Scale" else Normalize()
        case _:
            return _without_weights(node)
    for name, array in zip(("weight", "bias"), arrays):
        setattr(made[1] if isinstance(made, nn.Sequential) else made, name, nn.Parameter(array))
    return made


def torch_net(net: caffelite.Net):
    """A module from the net's inputs to a dict of its outputs, and its parameters' names by our layers and indices.

    SSD's priors are constants, and are left out.
    """
    graph, steps, names, blobs, merged = fx.Graph(), {}, {}, {}, None
    for node, after in zip(net.graph.nodes, [*net.graph.nodes[1:], None]):
        bottoms = [blobs.get(name) for name in node.bottom_names]
        if node.type == "Input":
            blobs |= {name: graph.placeholder(f"input_{len(blobs) + at}") for at, name in enumerate(node.top_names)}
        elif node.type == "Split" or node is merged:
            blobs |= dict.fromkeys(node.top_names, bottoms[0])
        elif node.type != "PriorBox" and None not in bottoms:
            scaled = node.type == "BatchNorm" and after and after.type == "Scale" and after.bottom == node.top
            merged, key = after if scaled else None, f"step_{node.index}"
            steps[key] = _module(node, merged)
            blobs[node.top_names[0]] = graph.call_module(key, tuple(bottoms))
            own = enumerate(steps[key].named_parameters(key))
            names |= {((merged or node).name, at): name for at, (name, _) in own}
    graph.output({name: blobs[name] for name in net.outputs if name in blobs and name not in net.inputs})
    return fx.GraphModule(steps, graph), names
