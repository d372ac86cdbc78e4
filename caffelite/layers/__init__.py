"""The built-in layers: their settings, shapes and plain maths. Importing this registers them. Internal."""

from typing import Any

from ..layer import layer_type_list
from . import (  # noqa: F401
    accuracy,
    activations,
    attention,
    batch_norm,
    concat,
    convolution,
    crop,
    data,
    dropout,
    eltwise,
    embed,
    forks,
    functions,
    inner_product,
    inner_product_softmax_loss,
    input,
    layer_norm,
    local_norm,
    losses,
    parameter,
    pooling,
    prelu,
    python,
    recurrent,
    reduction,
    reshape,
    scale,
    select,
    softmax,
    softmax_loss,
    split,
)


def __dir__() -> list[str]:
    return layer_type_list()


def __getattr__(name: str) -> Any:
    """This package is also NetSpec's `layers`, whose public names are the layer types: `layers.Convolution(...)`."""
    if not name[:1].isupper():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ..net_spec import layers

    return getattr(layers, name)
