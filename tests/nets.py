"""Short ways to write the nets that tests need, and to compare their results."""

from pathlib import Path

import numpy as np

import caffelite

ROOT = Path(__file__).parent.parent
TOLERANCE = {"fp64": 1e-12, "fp32": 5e-6, "tf32": 4e-3, "fp16": 4e-3, "bf16": 3e-2}


def builtin_layer_types():
    """Without those that tests have registered."""
    return {kind for kind, made in caffelite.layer._registry.items() if made.__module__.startswith("caffelite.")}


def layer(name, kind, bottoms="", tops="", settings=""):
    links = [f'bottom: "{blob}"' for blob in bottoms.split()] + [f'top: "{blob}"' for blob in tops.split()]
    return f'layer {{ name: "{name}" type: "{kind}" {" ".join(links)} {settings} }}\n'


def inputs(**shapes):
    listed = " ".join("shape { " + " ".join(f"dim: {size}" for size in shape) + " }" for shape in shapes.values())
    return layer("input", "Input", "", " ".join(shapes), f"input_param {{ {listed} }}")


def dense(name, bottom, outputs, settings=""):
    fillers = 'weight_filler { type: "xavier" } bias_filler { type: "gaussian" std: 0.1 }'
    return layer(
        name, "InnerProduct", bottom, name, f"inner_product_param {{ num_output: {outputs} {fillers} }} {settings}"
    )


def conv(name, bottom, outputs, settings=""):
    own = f'num_output: {outputs} kernel_size: 3 pad: 1 weight_filler {{ type: "xavier" }} bias_filler {{ value: 0.1 }}'
    return layer(name, "Convolution", bottom, name, f"convolution_param {{ {own} }} {settings}")


def build(*layers, phase=caffelite.TRAIN, force_backward=True, **options):
    return caffelite.Net.from_string("force_backward: true\n" * force_backward + "".join(layers), phase, **options)


def noise(*shape, seed=0):
    """Values that every precision holds exactly, so that all engines start from the same numbers."""
    values = np.random.default_rng(seed).standard_normal(shape, np.float32)
    return np.asarray(np.round(values.clip(-3.9, 3.9) * 64) / 64)


def on_numpy(net):
    for name in net.layer_dict:
        net.set_engine(name, "NUMPY")
    return net


def copy_params(source, target):
    for name, blobs in source.params.items():
        for old, new in zip(blobs, target.params[name]):
            new.data[...] = old.data


def assert_close(got, want, tolerance=TOLERANCE["fp32"], what="", scale=0.0):
    """Relative to the largest finite value expected, or to `scale`. NaN and infinities must be in the same places."""
    want = np.asarray(want, np.float64)
    largest = np.abs(want[np.isfinite(want)]).max(initial=scale)
    assert np.shape(got) == want.shape, what
    np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * largest + 1e-30, equal_nan=True, err_msg=what)


def log_softmax(x, axis=1):
    with np.errstate(all="ignore"):
        shifted = x.astype(np.float64) - x.max(axis, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))
