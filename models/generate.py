"""Write the prototxts of the ImageNet models: `python models/generate.py`."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf import text_format

import caffelite
from caffelite import layers as L
from caffelite import params as P
from caffelite.net_spec import Top

CLASSES = 1000
MSRA, XAVIER = {"type": "msra"}, {"type": "xavier"}
HEADER = "# Written by models/generate.py.\n"


def gaussian(std: float) -> dict[str, Any]:
    return {"type": "gaussian", "std": std}


class Builder:
    """Adds named layers to a NetSpec. A deploy net gets no fillers, learning rates or losses."""

    def __init__(self, label: Top | None, filler: dict[str, Any]) -> None:
        self.spec, self.label, self.filler = caffelite.NetSpec(), label, filler
        self.training = label is not None

    def add(self, name: str, top: Top) -> Top:
        self.spec[name] = top
        return top

    def _learning(self, filler: dict[str, Any] | None, bias: float | None) -> dict[str, Any]:
        """`bias` is its first value, or None for no bias."""
        settings: dict[str, Any] = {"bias_term": False} if bias is None else {}
        if self.training:
            settings["weight_filler"] = filler or self.filler
            if bias is not None:
                settings["param"] = [{"lr_mult": 1}, {"lr_mult": 2, "decay_mult": 0}]
            if bias:
                settings["bias_filler"] = {"value": bias}
        return settings

    def conv(
        self,
        name: str,
        x: Top,
        outputs: int,
        kernel: int,
        *,
        stride: int = 1,
        pad: int | None = None,
        group: int = 1,
        filler: dict[str, Any] | None = None,
        bias: float | None = 0,
    ) -> Top:
        given = {"stride": (stride, 1), "pad": (kernel // 2 if pad is None else pad, 0), "group": (group, 1)}
        settings = {key: value for key, (value, default) in given.items() if value != default}
        settings |= self._learning(filler, bias)
        return self.add(name, L.Convolution(x, num_output=outputs, kernel_size=kernel, **settings))

    def dense(self, name: str, x: Top, outputs: int, filler: dict[str, Any] | None = None, bias: float = 0) -> Top:
        return self.add(name, L.InnerProduct(x, num_output=outputs, **self._learning(filler, bias)))

    def relu(self, name: str, x: Top) -> Top:
        return self.add(name, L.ReLU(x, in_place=True))

    def dropout(self, name: str, x: Top, ratio: float) -> Top:
        return self.add(name, L.Dropout(x, in_place=True, dropout_ratio=ratio))

    def lrn(self, name: str, x: Top) -> Top:
        return self.add(name, L.LRN(x, local_size=5, alpha=1e-4, beta=0.75))

    def pool(self, name: str, x: Top, kernel: int, stride: int, method: int = P.Pooling.MAX, **more: int) -> Top:
        return self.add(name, L.Pooling(x, pool=method, kernel_size=kernel, stride=stride, **more))

    def normalise(self, name: str, scale_name: str, x: Top, in_place: bool) -> Top:
        statistics = {} if self.training else {"use_global_stats": True}
        no_decay = {"param": [{"decay_mult": 0}] * 2} if self.training else {}
        x = self.add(name, L.BatchNorm(x, in_place=in_place, **statistics))
        return self.add(scale_name, L.Scale(x, in_place=True, bias_term=True, **no_decay))

    def finish(self, scores: Top, prefix: str = "", loss_weight: float = 1) -> None:
        if not self.training:
            self.add("prob", L.Softmax(scores))
            return
        weight = {} if loss_weight == 1 else {"loss_weight": loss_weight}
        self.add(f"{prefix}loss", L.SoftmaxWithLoss(scores, self.label, **weight))
        for k in (1, 5):
            self.add(f"{prefix}top-{k}", L.Accuracy(scores, self.label, top_k=k, include={"phase": caffelite.TEST}))


def dense_head(b: Builder, x: Top) -> None:
    """AlexNet's classifier, which VGG kept."""
    for number in (6, 7):
        x = b.relu(f"relu{number}", b.dense(f"fc{number}", x, 4096, gaussian(0.005), bias=0.1))
        x = b.dropout(f"drop{number}", x, 0.5)
    b.finish(b.dense("fc8", x, CLASSES, gaussian(0.01)))


def alexnet(b: Builder, x: Top) -> None:
    x = b.relu("relu1", b.conv("conv1", x, 96, 11, stride=4, pad=0))
    x = b.pool("pool1", b.lrn("norm1", x), 3, 2)
    x = b.relu("relu2", b.conv("conv2", x, 256, 5, group=2, bias=0.1))
    x = b.pool("pool2", b.lrn("norm2", x), 3, 2)
    x = b.relu("relu3", b.conv("conv3", x, 384, 3))
    x = b.relu("relu4", b.conv("conv4", x, 384, 3, group=2, bias=0.1))
    x = b.relu("relu5", b.conv("conv5", x, 256, 3, group=2, bias=0.1))
    dense_head(b, b.pool("pool5", x, 3, 2))


def vgg16(b: Builder, x: Top) -> None:
    for stage, (outputs, depth) in enumerate([(64, 2), (128, 2), (256, 3), (512, 3), (512, 3)], 1):
        for step in range(1, depth + 1):
            x = b.relu(f"relu{stage}_{step}", b.conv(f"conv{stage}_{step}", x, outputs, 3))
        x = b.pool(f"pool{stage}", x, 2, 2)
    dense_head(b, x)


# The outputs of 1x1, 3x3_reduce, 3x3, 5x5_reduce, 5x5 and pool_proj.
INCEPTIONS = {
    "3a": (64, 96, 128, 16, 32, 32),
    "3b": (128, 128, 192, 32, 96, 64),
    "4a": (192, 96, 208, 16, 48, 64),
    "4b": (160, 112, 224, 24, 64, 64),
    "4c": (128, 128, 256, 24, 64, 64),
    "4d": (112, 144, 288, 32, 64, 64),
    "4e": (256, 160, 320, 32, 128, 128),
    "5a": (256, 160, 320, 32, 128, 128),
    "5b": (384, 192, 384, 48, 128, 128),
}


def googlenet(b: Builder, x: Top) -> None:
    def unit(scope: str, name: str, x: Top, outputs: int, kernel: int) -> Top:
        return b.relu(f"{scope}/relu_{name}", b.conv(f"{scope}/{name}", x, outputs, kernel, bias=0.2))

    def inception(scope: str, x: Top, outputs: tuple[int, ...]) -> Top:
        branches = (
            unit(scope, "1x1", x, outputs[0], 1),
            unit(scope, "3x3", unit(scope, "3x3_reduce", x, outputs[1], 1), outputs[2], 3),
            unit(scope, "5x5", unit(scope, "5x5_reduce", x, outputs[3], 1), outputs[4], 5),
            unit(scope, "pool_proj", b.pool(f"{scope}/pool", x, 3, 1, pad=1), outputs[5], 1),
        )
        return b.add(f"{scope}/output", L.Concat(*branches))

    def auxiliary_classifier(scope: str, x: Top) -> None:
        x = unit(scope, "conv", b.pool(f"{scope}/ave_pool", x, 5, 3, P.Pooling.AVE), 128, 1)
        x = b.relu(f"{scope}/relu_fc", b.dense(f"{scope}/fc", x, 1024, bias=0.2))
        x = b.dropout(f"{scope}/drop_fc", x, 0.7)
        b.finish(b.dense(f"{scope}/classifier", x, CLASSES, gaussian(0.001)), f"{scope}/", 0.3)

    x = b.relu("conv1/relu_7x7", b.conv("conv1/7x7_s2", x, 64, 7, stride=2, bias=0.2))
    x = b.lrn("pool1/norm1", b.pool("pool1/3x3_s2", x, 3, 2))
    x = b.lrn("conv2/norm2", unit("conv2", "3x3", unit("conv2", "3x3_reduce", x, 64, 1), 192, 3))
    for name, outputs in INCEPTIONS.items():
        if name.endswith("a"):
            x = b.pool(f"pool{int(name[0]) - 1}/3x3_s2", x, 3, 2)
        x = inception(f"inception_{name}", x, outputs)
        if b.training and name in ("4a", "4d"):
            auxiliary_classifier("loss1" if name == "4a" else "loss2", x)
    x = b.dropout("pool5/drop_7x7_s1", b.pool("pool5/7x7_s1", x, 7, 1, P.Pooling.AVE), 0.4)
    b.finish(b.dense("loss3/classifier", x, CLASSES), "loss3/")


def resnet50(b: Builder, x: Top) -> None:
    def unit(name: str, x: Top, outputs: int, kernel: int, stride: int = 1, relu: bool = True) -> Top:
        x = b.conv(f"res{name}", x, outputs, kernel, stride=stride, bias=None)
        x = b.normalise(f"bn{name}", f"scale{name}", x, in_place=True)
        return b.relu(f"res{name}_relu", x) if relu else x

    x = b.normalise("bn_conv1", "scale_conv1", b.conv("conv1", x, 64, 7, stride=2), in_place=True)
    x = b.pool("pool1", b.relu("conv1_relu", x), 3, 2)
    for stage, width, blocks in [(2, 64, "abc"), (3, 128, "abcd"), (4, 256, "abcdef"), (5, 512, "abc")]:
        for block in blocks:
            name, stride = f"{stage}{block}", 2 if block == "a" and stage > 2 else 1
            shortcut = unit(f"{name}_branch1", x, 4 * width, 1, stride, relu=False) if block == "a" else x
            x = unit(f"{name}_branch2b", unit(f"{name}_branch2a", x, width, 1, stride), width, 3)
            x = unit(f"{name}_branch2c", x, 4 * width, 1, relu=False)
            x = b.relu(f"res{name}_relu", b.add(f"res{name}", L.Eltwise(shortcut, x)))
    b.finish(b.dense("fc1000", b.pool("pool5", x, 7, 1, P.Pooling.AVE), CLASSES, gaussian(0.01)))


# Runs of blocks, as (outputs, the first one's stride, names). The published Caffe model, unlike the paper, shrinks the
# image at 96 channels and not at 64, and has ReLU for ReLU6.
BOTTLENECKS = [
    (16, 1, "2_1"),
    (24, 2, "2_2 3_1"),
    (32, 2, "3_2 4_1 4_2"),
    (64, 1, "4_3 4_4 4_5 4_6"),
    (96, 2, "4_7 5_1 5_2"),
    (160, 2, "5_3 6_1 6_2"),
    (320, 1, "6_3"),
]


def mobilenet_v2(b: Builder, x: Top) -> None:
    def unit(name: str, x: Top, outputs: int, kernel: int, **settings: Any) -> Top:
        x = b.conv(f"conv{name}", x, outputs, kernel, bias=None, **settings)
        x = b.normalise(f"conv{name}/bn", f"conv{name}/scale", x, in_place=False)
        return x if name.endswith("linear") else b.relu(f"relu{name}", x)

    channels = 32
    x = unit("1", x, channels, 3, stride=2)
    for outputs, stride, names in BOTTLENECKS:
        for index, name in enumerate(names.split()):
            wide = channels if name == "2_1" else 6 * channels
            y = unit(f"{name}/expand", x, wide, 1)
            y = unit(f"{name}/dwise", y, wide, 3, stride=1 if index else stride, group=wide)
            y = unit(f"{name}/linear", y, outputs, 1)
            x, channels = b.add(f"block_{name}", L.Eltwise(x, y)) if index else y, outputs
    x = b.add("pool6", L.Pooling(unit("6_4", x, 1280, 1), pool=P.Pooling.AVE, global_pooling=True))
    b.finish(b.conv("fc7", x, CLASSES, 1, filler=gaussian(0.01)))


@dataclass(frozen=True)
class Model:
    body: Callable[[Builder, Top], None]
    filler: dict[str, Any]
    batch: int
    schedule: dict[str, Any]  # the solver's own settings
    size: int = 224
    mean: tuple[float, ...] = (104, 117, 123)  # blue, green, red
    scale: float = 1

    def deploy(self) -> str:
        b = Builder(None, self.filler)
        self.body(b, b.add("data", L.Input(shape={"dim": [1, 3, self.size, self.size]})))
        return self._text(b.spec.to_proto().layer)

    def train_val(self) -> str:
        images, labels = self._data("train", caffelite.TRAIN, self.batch)
        b = Builder(labels, self.filler)
        b.spec.data, b.spec.label = images, labels
        self.body(b, images)
        validation = caffelite.NetSpec()
        validation.data, validation.label = self._data("val", caffelite.TEST, 50)
        training, *rest = b.spec.to_proto().layer
        return self._text([training, *validation.to_proto().layer, *rest])

    def solver(self) -> str:
        stem = f"models/{self.body.__name__}"
        shared = {"test_iter": [1000], "test_interval": 5000, "display": 100, "momentum": 0.9, "snapshot": 20_000}
        solver = caffelite.proto.caffe_pb2.SolverParameter(
            net=f"{stem}/train_val.prototxt", snapshot_prefix=f"{stem}/snapshot", **shared, **self.schedule
        )
        return HEADER + text_format.MessageToString(solver)

    def _data(self, split: str, phase: int, batch: int) -> tuple[Top, Top]:
        transform = {"crop_size": self.size, "mean_value": self.mean, "mirror": phase == caffelite.TRAIN}
        transform |= {} if self.scale == 1 else {"scale": self.scale}
        source = {"source": f"data/imagenet/{split}_lmdb", "backend": P.Data.LMDB, "batch_size": batch}
        return L.Data(ntop=2, include={"phase": phase}, transform_param=transform, **source)

    def _text(self, layers: Any) -> str:
        lines = "".join(f"layer {{ {text_format.MessageToString(layer, as_one_line=True)} }}\n" for layer in layers)
        return HEADER + f'name: "{self.body.__name__}"\n' + re.sub(r"(\d)\.0 ", r"\1 ", lines)


def steps(rate: float, decay: float, every: int, total: int, **more: int) -> dict[str, Any]:
    schedule = {"lr_policy": "step", "gamma": 0.1, "stepsize": every, "max_iter": total}
    return {"base_lr": rate, "weight_decay": decay, **schedule, **more}


def linear(rate: float, decay: float, total: int, **more: int) -> dict[str, Any]:
    return {"base_lr": rate, "weight_decay": decay, "lr_policy": "poly", "power": 1, "max_iter": total, **more}


MODELS = [
    Model(alexnet, gaussian(0.01), 256, steps(0.01, 5e-4, 100_000, 450_000), size=227),
    Model(googlenet, XAVIER, 128, linear(0.01, 2e-4, 600_000)),
    Model(vgg16, XAVIER, 64, steps(0.01, 5e-4, 100_000, 370_000, iter_size=4), mean=(103.939, 116.779, 123.68)),
    Model(resnet50, MSRA, 64, steps(0.1, 1e-4, 150_000, 450_000, iter_size=4)),
    Model(
        mobilenet_v2, MSRA, 128, linear(0.05, 4e-5, 750_000, iter_size=2), mean=(103.94, 116.78, 123.68), scale=0.017
    ),
]


def files() -> dict[str, str]:
    """Each file's text, by its path under models/."""
    return {
        f"{model.body.__name__}/{write.__name__}.prototxt": write()
        for model in MODELS
        for write in (model.deploy, model.train_val, model.solver)
    }


if __name__ == "__main__":
    for name, text in files().items():
        path = Path(__file__).parent / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, encoding="utf-8", newline="\n")
