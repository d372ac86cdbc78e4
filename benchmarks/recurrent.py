"""LSTM against PyTorch's, which on a GPU is cuDNN's: the time of a forward and a backward pass.

    python benchmarks/recurrent.py [--cpu] [--precision fp32 tf32 fp16] [--random COUNT] [--seed 0]

Needs PyTorch, which on a GPU gets the better of its eager time and a CUDA graph's.
"""

import argparse

import numpy as np
import timing
import torch

import caffelite

SIZES = (100, 64, 512), (35, 32, 256), (200, 16, 128), (50, 128, 1024)  # steps, streams, and inputs and width alike
CPU_SIZES = (20, 64, 512), (35, 32, 256), (200, 16, 128), (50, 1, 256)
PRECISIONS = {
    "fp32": (torch.float32, 1e-4),
    "tf32": (torch.float32, 5e-3),
    "fp16": (torch.float16, 1e-2),
    "bf16": (torch.bfloat16, 5e-2),
}


def random_sizes(count, seed):
    """Of 100 steps, log-uniform in streams from 1 to 256 and in width from 64 to 1,024."""
    drawn = 2 ** np.random.default_rng(seed).uniform((0, 6), (8, 10), (count, 2))
    return [(100, streams, width) for streams, width in drawn.round().astype(int).tolist()]


def in_caffes_order(tensor):
    entering, forgetting, candidate, leaving = tensor.chunk(4)
    return torch.cat([entering, forgetting, leaving, candidate])


def on_host(tensor):
    return tensor.detach().float().cpu().numpy()


def compare(steps, streams, width, precision, device):
    """Both times, and the largest relative difference among the output and the four gradients."""
    torch.manual_seed(0)
    dtype = PRECISIONS[precision][0]
    lstm = torch.nn.LSTM(width, width, device=device, dtype=dtype)
    lstm.bias_hh_l0.requires_grad_(False).zero_()  # Caffe has one bias
    x, dy = (torch.randn(steps, streams, width, device=device, dtype=dtype) for _ in range(2))
    learnt = lstm.weight_ih_l0, lstm.bias_ih_l0, lstm.weight_hh_l0
    x.requires_grad_()

    def theirs():
        y = lstm(x)[0]
        return y, *torch.autograd.grad(y, (x, *learnt), dy)

    text = f"""force_backward: true
        input: "x" input_shape {{ dim: [{steps}, {streams}, {width}] }}
        input: "cont" input_shape {{ dim: [{steps}, {streams}] }}
        layer {{ name: "lstm" type: "LSTM" bottom: "x" bottom: "cont" top: "y"
                 recurrent_param {{ num_output: {width} }} }}"""
    net = caffelite.Net.from_string(text, caffelite.TRAIN, precision=precision)
    net.blobs["x"].data[...], net.blobs["y"].diff[...], net.blobs["cont"].data[1:] = on_host(x), on_host(dy), 1
    for blob, tensor in zip(net.params["lstm"], learnt):
        blob.data[...] = on_host(in_caffes_order(tensor))

    def ours():
        net.clear_param_diffs()
        net.forward_pass()
        net.backward_pass()

    if device == "cpu":
        times = list(timing.on_cpu({"ours": ours, "theirs": theirs}, rounds=3).values())
    else:
        replay = timing.as_graph(lambda: [each.detach() for each in theirs()])[0]
        own, *peers = (timing.on_gpu(call, calls=2, repeats=3) for call in (ours, theirs, replay))
        times = [own, min(peers)]
    y, dx, *gradients = theirs()
    wanted = map(on_host, (y, dx, *map(in_caffes_order, gradients)))
    found = net.blobs["y"].data, net.blobs["x"].diff, *(blob.diff for blob in net.params["lstm"])
    error = np.max([np.linalg.norm(got - want) / np.linalg.norm(want) for got, want in zip(found, wanted)])
    return *times, error, net.engines["lstm"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cpu", action="store_true", help="on the CPU, in fp32 and at smaller sizes")
    parser.add_argument("--precision", nargs="+", choices=PRECISIONS, default=["fp32", "tf32", "fp16"])
    parser.add_argument(
        "--random", type=int, default=0, metavar="COUNT", help="so many drawn sizes, after the fixed ones"
    )
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    sizes = [*(CPU_SIZES if arguments.cpu else SIZES), *random_sizes(arguments.random, arguments.seed)]
    if arguments.cpu:
        print(f"# CPU, {torch.get_num_threads()} threads, PyTorch {torch.__version__}")
    else:
        caffelite.set_mode_gpu()
        print(f"# {torch.cuda.get_device_name()}, PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}")
    print("precision\tsteps\tstreams\twidth\tengine\tours, ms\tPyTorch, ms\tspeed\tdifference")
    wrong = False
    for precision in ["fp32"] if arguments.cpu else arguments.precision:
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
        for size in sizes:
            ours, theirs, error, engine = compare(*size, precision, "cpu" if arguments.cpu else "cuda")
            figures = f"{ours * 1e3:.2f}", f"{theirs * 1e3:.2f}", f"{theirs / ours:.2f}", f"{error:.0e}"
            print(precision, *size, engine, *figures, sep="\t", flush=True)
            wrong |= not error <= PRECISIONS[precision][1]
    if wrong:
        raise SystemExit("some results differ by more than their precision allows")


if __name__ == "__main__":
    main()
