"""Where PyTorch has the same function, the values and gradients are the same."""

import numpy as np
import pytest

from ..layers.case import Case
from ..layers.support import each_runnable, net_on
from ..nets import assert_close, noise

torch = pytest.importorskip("torch")
F = torch.nn.functional

SHAPE = 4, 5, 3
LABELS = np.random.default_rng(0).integers(5, size=(4, 3))
TARGETS = np.abs(noise(*SHAPE, seed=1)).astype(float) + 0.1
WEIGHTS = torch.tensor([1, 0.5, 2, 0.25, 3], dtype=torch.float64)
WEIGHTED = "class_weighting: [1, 0.5, 2, 0.25, 3] normalization: NONE"

FUNCTIONS = [
    ("Softmax", "", None, lambda x: F.softmax(x, 1)),
    ("LogSoftmax", "softmax_param { axis: -1 }", None, lambda x: F.log_softmax(x, -1)),
    ("SoftmaxWithLoss", "", LABELS, F.cross_entropy),
    (
        "SoftmaxWithLoss",
        "loss_param { label_smoothing: 0.125 ignore_label: 2 }",
        LABELS,
        lambda x, t: F.cross_entropy(x, t, ignore_index=2, label_smoothing=0.125),
    ),
    (
        "SoftmaxWithLoss",
        f"loss_param {{ {WEIGHTED} label_smoothing: 0.25 }}",
        LABELS,
        lambda x, t: F.cross_entropy(x, t, WEIGHTS, reduction="sum", label_smoothing=0.25),
    ),
    ("NLLLoss", "loss_param { ignore_label: 1 }", LABELS, lambda x, t: F.nll_loss(x, t, ignore_index=1)),
    ("NLLLoss", f"loss_param {{ {WEIGHTED} }}", LABELS, lambda x, t: F.nll_loss(x, t, WEIGHTS, reduction="sum")),
    ("SoftmaxCrossEntropyLoss", "loss_param { normalization: VALID }", TARGETS, F.cross_entropy),
    ("SoftmaxCrossEntropyLoss", "", TARGETS, lambda x, t: F.cross_entropy(x, t, reduction="sum") / 4),
    ("KLDivLoss", "", TARGETS, lambda x, t: F.kl_div(x, t, reduction="sum") / 12),
    (
        "KLDivLoss",
        "kl_div_loss_param { size_average: true }",
        TARGETS,
        lambda x, t: F.kl_div(x, t, reduction="none").mean(),
    ),
    ("KLDivLoss", "kl_div_loss_param { size_average: false }", TARGETS, lambda x, t: F.kl_div(x, t, reduction="sum")),
    (
        "KLDivLoss",
        "loss_param { normalization: BATCH_SIZE }",
        TARGETS,
        lambda x, t: F.kl_div(x, t, reduction="batchmean"),
    ),
    (
        "InnerProductSoftmaxLoss",
        "inner_product_param { num_output: 5 }",
        LABELS[:, 0],
        lambda x, t, w, b: F.cross_entropy(F.linear(x.flatten(1), w, b), t),
    ),
]


def as_case(number, kind, settings, targets):
    shapes = {"x": SHAPE} | ({} if targets is None else {"t": targets.shape})
    return Case(kind, str(number), shapes, settings, values={"t": lambda _: targets})


CASES = [as_case(number, *row[:3]) for number, row in enumerate(FUNCTIONS)]


@each_runnable(CASES, precisions=["fp64"])
def test_values_and_gradients(case, engine, precision):
    _, _, targets, function = FUNCTIONS[int(case.name)]
    given = {"x": noise(*SHAPE).astype(float)} | ({} if targets is None else {"t": targets})
    net = net_on(case, engine, precision)
    params = net.params.get("op", [])
    for blob in params:
        blob.data[...] = noise(*blob.shape, seed=7)
    arrays = [*given.values(), *(blob.data for blob in params)]
    tensors = [torch.tensor(array, requires_grad=array.dtype == float) for array in arrays]
    expected = function(*tensors)
    dy = noise(*expected.shape, seed=3).astype(float)
    expected.backward(torch.tensor(dy))
    assert_close(net.forward(**given)["y"], expected.detach().numpy(), 1e-12)
    for gradient, tensor in zip([*net.backward(y=dy).values(), *(blob.diff for blob in params)], tensors):
        if tensor.requires_grad:
            assert_close(gradient, tensor.grad.numpy(), 1e-12)
