"""InnerProductSoftmaxLoss against PyTorch's linear and cross_entropy: time and peak memory of forward plus backward.

    python benchmarks/output_layer.py

Needs PyTorch and a GPU. docs/performance.md has the method.
"""

import gc

import cupy
import timing
import torch
import torch.nn.functional as F

import caffelite

ROWS, INPUTS, CLASSES = 16_384, 1024, 131_072

# The Scale layer stands for the rest of a model: it makes x need a gradient, as it does in PyTorch below.
PROTOTXT = f"""
input: "x" input_shape {{ dim: {ROWS} dim: {INPUTS} }}
input: "label" input_shape {{ dim: {ROWS} }}
layer {{ name: "body" type: "Scale" bottom: "x" top: "hidden" }}
layer {{ name: "output" type: "InnerProductSoftmaxLoss" bottom: "hidden" bottom: "label" top: "loss"
         inner_product_param {{ num_output: {CLASSES} }} }}
"""


def problem(dtype):
    torch.manual_seed(0)
    x, weights, bias = (torch.randn(shape, device="cuda") for shape in [(ROWS, INPUTS), (CLASSES, INPUTS), (CLASSES,)])
    return (
        x.to(dtype),
        (weights / INPUTS**0.5).to(dtype),
        bias.to(dtype),
        torch.randint(CLASSES, (ROWS,), device="cuda"),
    )


def run_pytorch(dtype):
    *tensors, labels = problem(dtype)
    for tensor in tensors:
        tensor.requires_grad_()

    def step():
        loss = F.cross_entropy(F.linear(*tensors), labels)
        return loss.detach(), *torch.autograd.grad(loss, tensors)

    torch.cuda.reset_peak_memory_stats()
    seconds = timing.on_gpu(step, calls=1, repeats=3)
    return seconds, torch.cuda.max_memory_allocated(), [result.float().cpu() for result in step()]


def run_caffelite(precision, dtype):
    net = caffelite.Net.from_string(PROTOTXT, caffelite.TRAIN, precision=precision)
    for blob, tensor in zip([net.blobs["x"], *net.params["output"], net.blobs["label"]], problem(dtype)):
        torch.from_dlpack(blob.gpu_data).copy_(tensor)

    def step():
        net.clear_param_diffs()
        net.forward_pass()
        net.backward_pass()

    seconds = timing.on_gpu(step, calls=1, repeats=3)
    peak = cupy.get_default_memory_pool().total_bytes()  # the pool has given nothing back
    arrays = [net.blobs["loss"].data, net.blobs["hidden"].diff, *(blob.diff for blob in net.params["output"])]
    return seconds, peak, [torch.from_numpy(array.copy()) for array in arrays]


def main():
    caffelite.set_mode_gpu()
    print(f"# {torch.cuda.get_device_name()}, PyTorch {torch.__version__}, {ROWS} x {INPUTS} -> {CLASSES}")
    for precision, dtype, tolerance in (
        ("fp32", torch.float32, 1e-4),
        ("tf32", torch.float32, 3e-3),
        ("bf16", torch.bfloat16, 3e-2),
    ):
        torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
        their_time, their_peak, expected = run_pytorch(dtype)
        torch.cuda.empty_cache()
        time, peak, results = run_caffelite(precision, dtype)
        gc.collect()
        cupy.get_default_memory_pool().free_all_blocks()
        error = max(float((got - want).norm() / want.norm()) for got, want in zip(results, expected))
        if not error <= tolerance:
            raise SystemExit(f"{precision}: the results differ by {error:.1e}")
        print(
            f"{precision}: caffelite {time * 1e3:.1f} ms, {peak / 2**30:.2f} GiB; PyTorch {their_time * 1e3:.1f} ms, "
            f"{their_peak / 2**30:.2f} GiB; results differ by {error:.0e}"
        )


if __name__ == "__main__":
    main()
