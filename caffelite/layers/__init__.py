"""The built-in layers: their settings, shapes and plain maths. Importing this registers them. Internal."""

from . import (  # noqa: F401
    accuracy,
    activations,
    batch_norm,
    convolution,
    data,
    dropout,
    eltwise,
    embed,
    forks,
    inner_product,
    inner_product_softmax_loss,
    input,
    pooling,
    prelu,
    scale,
    softmax,
    softmax_loss,
    split,
)
