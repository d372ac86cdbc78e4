"""A training step of GPT-2 in bf16, which is both passes and AdamW: caffelite against torch.compile.

    python benchmarks/gpt.py [--batch 8] [--steps 1024] [--layers 12] [--peers cudnn flash cudnn:max-autotune]

Each contender has a process of its own, so that all compile at once. Then they take turns on the GPU.
Needs PyTorch. docs/performance.md has the method.
"""

import argparse
import contextlib
import gc
import multiprocessing
import runpy
import tempfile
from pathlib import Path

import timing
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import caffelite

RATE, MOMENTA, DECAY = 3e-4, (0.9, 0.95), 0.1
BACKENDS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
STEPS_CHECKED = 5
LOSS = """
layer { name: "targets" type: "Input" top: "targets" input_param { shape { dim: 1 dim: 1 } } }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "lm_head" bottom: "targets" top: "loss" softmax_param { axis: 2 } }
"""


class Block(torch.nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.ln_1 = heads, torch.nn.LayerNorm(width)
        self.qkv, self.out = torch.nn.Linear(width, 3 * width), torch.nn.Linear(width, width)
        self.ln_2 = torch.nn.LayerNorm(width)
        self.up, self.down = torch.nn.Linear(width, 4 * width), torch.nn.Linear(4 * width, width)

    def forward(self, x):
        q, k, v = (each.unflatten(2, (self.heads, -1)).transpose(1, 2) for each in self.qkv(self.ln_1(x)).chunk(3, 2))
        x = x + self.out(functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.ln_2(x)), approximate="tanh"))


class GPT(torch.nn.Module):
    """Its parameters are in the prototxt's order. The table has spare rows, without which its products are slow."""

    def __init__(self, options):
        super().__init__()
        self.vocabulary, width = options.vocabulary, options.width
        self.wte = torch.nn.Embedding(self.vocabulary + -self.vocabulary % 64, width)
        self.wpe = torch.nn.Embedding(options.steps, width)
        self.blocks = torch.nn.Sequential(*(Block(width, options.heads) for _ in range(options.layers)))
        self.ln_f = torch.nn.LayerNorm(width)

    def forward(self, tokens, targets):
        x = self.ln_f(self.blocks(self.wte(tokens) + self.wpe.weight))
        logits = functional.linear(x.flatten(0, 1), self.wte.weight)[:, : self.vocabulary]
        return functional.cross_entropy(logits, targets.flatten())

    def unpadded(self, tensors):
        first, *others = tensors
        return [first[: self.vocabulary], *others]


def start(options):
    """The same model, tokens and targets in every process."""
    torch.manual_seed(0)
    with torch.device("cuda"), torch.no_grad():
        model, text = GPT(options), torch.randint(options.vocabulary, (options.batch, options.steps + 1))
        for name, tensor in model.named_parameters():
            tensor.normal_(float("ln_" in name and name.endswith("weight")), 0.02)
    return model, text[:, :-1].contiguous(), text[:, 1:].contiguous()


def errors(options, loss, gradients):
    """Against PyTorch in float32: the loss's relative error, that of all gradients, and the worst parameter's."""
    (model, tokens, targets), exact = start(options), 0.0
    for sample in zip(tokens.split(1), targets.split(1)):
        share = model(*sample) / options.batch
        share.backward()
        exact += share.item()
    wanted = model.unpadded(tensor.grad for tensor in model.parameters())
    off, sizes = torch.tensor([((a - b).norm(), b.norm()) for a, b in zip(gradients, wanted, strict=True)]).T
    return abs(loss / exact - 1), float(off.norm() / sizes.norm()), float((off / sizes).max())


class Ours:
    def __init__(self, options):
        import cupy

        caffelite.set_mode_gpu()
        caffelite.init_log(1)
        self.solver = self._solver(options)
        self.net = net = self.solver.net
        blobs = [blob for name, own in net.params.items() if name != "lm_head" for blob in own]
        model, tokens, targets = start(options)
        for blob, tensor in zip(blobs, model.unpadded(model.parameters()), strict=True):
            torch.from_dlpack(blob.gpu_data).copy_(tensor.detach())
        for name, values in ("tokens", tokens), ("targets", targets), ("positions", torch.arange(options.steps)):
            net.blobs[name].reshape(options.batch, options.steps)
            net.blobs[name].data[...] = values.cpu().numpy()
        net.forward_pass()
        net.backward_pass()
        self.errors = errors(options, self.loss(), [torch.from_dlpack(blob.gpu_diff) for blob in blobs])
        self.solver.step(STEPS_CHECKED)
        self.later_loss = self.loss()
        gc.collect()
        self.bytes = cupy.get_default_memory_pool().used_bytes()  # it allocates nothing during a step

    @staticmethod
    def _solver(options):
        describe = runpy.run_path(str(Path(__file__).parent.parent / "examples/gpt2.py"))["describe"]
        sizes = options.width, options.heads, options.layers, options.steps, options.vocabulary
        text = describe(dict(zip(("n_embd", "n_head", "n_layer", "n_positions", "vocab_size"), sizes)))
        with tempfile.TemporaryDirectory() as folder:
            net, solver = Path(folder, "net"), Path(folder, "solver")
            net.write_text(text + LOSS)
            solver.write_text(
                f'net: "{net.as_posix()}" type: "AdamW" lr_policy: "fixed" base_lr: {RATE} weight_decay: {DECAY} '
                f"momentum: {MOMENTA[0]} momentum2: {MOMENTA[1]} delta: 1e-8"
            )
            return caffelite.get_solver(solver, precision="bf16", keep=[])

    def loss(self):
        return float(self.net.blobs["loss"].data)

    def seconds(self):
        return timing.on_gpu(lambda: self.solver.step(1), repeats=5)


class Theirs:
    """`name` is an attention backend, and after a colon any mode of torch.compile."""

    def __init__(self, options, name):
        backend, _, mode = name.partition(":")
        self.backend, (self.model, *self.batch) = BACKENDS[backend], start(options)
        torch.compiler.config.cache_key_tag = backend  # or its cache would hand one backend the other's code
        self.compiled = torch.compile(self.model, mode=f"{mode}-no-cudagraphs" if mode else None)
        self.optimiser = torch.optim.AdamW(
            self.model.parameters(), RATE, MOMENTA, weight_decay=DECAY, fused=True, capturable=True
        )
        loss = self.differentiate().item()
        self.errors = errors(options, loss, self.model.unpadded(tensor.grad for tensor in self.model.parameters()))
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        self.later_loss = [self.step().item() for _ in range(STEPS_CHECKED)][-1]
        self.bytes = torch.cuda.max_memory_allocated()

    def differentiate(self):
        self.optimiser.zero_grad()
        with torch.autocast("cuda", torch.bfloat16), sdpa_kernel(self.backend):
            loss = self.compiled(*self.batch)
        loss.backward()
        return loss.detach()

    def step(self):
        loss = self.differentiate()
        self.optimiser.step()
        return loss

    def seconds(self):
        """The better of plain calls, and of the whole step as one CUDA graph."""
        return min(timing.on_gpu(self.step, repeats=5), timing.on_gpu(timing.as_graph(self.step)[0], repeats=5))


def contend(options, name, pipe):
    side = Ours(options) if name == "caffelite" else Theirs(options, name)
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    pipe.send(torch.cuda.get_device_name())
    pipe.recv()
    pipe.send((side.seconds(), side.bytes, side.later_loss, *side.errors))


def parse(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, size in {"batch": 8, "steps": 1024, "layers": 12, "width": 768, "heads": 12, "vocabulary": 50257}.items():
        parser.add_argument(f"--{name}", type=int, default=size)
    parser.add_argument("--peers", nargs="+", default=list(BACKENDS))
    parser.add_argument("--pause", action="store_true", help="once all have compiled, wait for Enter before timing")
    return parser.parse_args(arguments)


def race(options, pipes):
    results = {}
    card, *_ = [pipe.recv() for pipe in pipes.values()]
    if options.pause:
        input("# Ready. Press Enter when the GPU is quiet.\n")
    print(f"# {card}, PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}")
    print(f"contender\tms\tMiB\tloss at step {STEPS_CHECKED}\terror of loss\tof gradients\tof the worst parameter's")
    for name, pipe in pipes.items():
        pipe.send("go")
        results[name] = seconds, size, loss, *off = pipe.recv()
        figures = f"{seconds * 1e3:.2f}", size >> 20, f"{loss:.4f}", *(f"{each:.1e}" for each in off)
        print(name, *figures, sep="\t", flush=True)
    (seconds, size, loss, *off), *peers = results.values()
    best, _, their_loss, *their_errors = min(peers)
    least = min(each[1] for each in peers)
    print(f"speed {best / seconds:.3f} of the fastest peer's, memory {size / least:.2f} of the smallest's")
    allowed = [max(3 * error, floor) for error, floor in zip(their_errors, (1e-3, 0.02, 0.05))]
    if not (all(error <= most for error, most in zip(off, allowed)) and abs(loss / their_loss - 1) < 5e-3):
        raise SystemExit("the results differ by more than bf16 allows")


def main():
    options, context, pipes = parse(), multiprocessing.get_context("spawn"), {}
    with contextlib.ExitStack() as cleanup:
        for name in "caffelite", *options.peers:
            pipes[name], theirs = context.Pipe()
            contender = context.Process(target=contend, args=(options, name, theirs))
            contender.start()
            cleanup.callback(contender.terminate)
            theirs.close()  # so that a contender's death is an error here, not a hang
        race(options, pipes)


if __name__ == "__main__":
    main()
