"""The two sides of the GPU race. Each is built on the host, and takes the GPU's memory only from `warm_up` on."""

import copy
import gc

import cupy
import torch
from race_nets import RATES
from torch_net import torch_net

import caffelite

_WARM_UPS = 3  # both sides choose kernels, then capture a graph, then replay it


def tidy():
    gc.collect()
    torch.cuda.empty_cache()
    cupy.get_default_memory_pool().free_all_blocks()


class Ours:
    wait = staticmethod(caffelite.synchronize)

    def __init__(self, model, precision, **options):
        self._model, self._net = model, model.build(precision, **options)

    def warm_up(self):
        """Returns the MiB that the net holds."""
        gc.collect()
        before = cupy.get_default_memory_pool().used_bytes()
        self.step = caffelite.SGD(self._net, *RATES).step if self._model.training else self._net.forward_pass
        for _ in range(_WARM_UPS):
            self.step()
        self.wait()
        gc.collect()
        return (cupy.get_default_memory_pool().used_bytes() - before) / 2**20

    def from_numpy(self):
        if not self._model.training:
            return self._net.forward(**self._model.inputs)
        for name, array in self._model.inputs.items():
            self._net.blobs[name].data[...] = array
        return self.step()

    def results(self, keys):
        """Outputs by name, and gradients by the layer's name and the parameter's index."""
        net = self._net
        net.forward_pass()
        if self._model.training:
            net.backward_pass()
        return {
            key: torch.tensor(net.blobs[key].data * (net.blob_loss_weights[key] or 1)).cuda()
            if isinstance(key, str)
            else torch.from_dlpack(net.params[key[0]][key[1]].gpu_diff).clone()
            for key in keys
        }


class Theirs:
    wait = staticmethod(torch.cuda.synchronize)

    def __init__(self, model, precision, tuned, compiled=False, **options):
        """`tuned` lists the precisions in which cuDNN times its kernels. The process keeps its first choice."""
        self._model, self._precision, self._tuned, self._compiled = model, precision, tuned, compiled
        self._module, self._names = torch_net(model.build("fp32", **options))
        self._type = torch.bfloat16 if precision == "bf16" and not model.training else torch.float32
        self._module.to(self._type).train(model.training)

    def _uploaded(self, pinned=False):
        tensors = map(torch.from_numpy, self._model.inputs.values())
        x, *others = (each.pin_memory().cuda(non_blocking=True) if pinned else each.cuda() for each in tensors)
        return x.to(self._type, memory_format=torch.channels_last), *others

    def _load(self):
        self._loaded = copy.deepcopy(self._module).cuda().to(memory_format=torch.channels_last)
        self._run, self._inputs = self._loaded, self._uploaded()
        if self._compiled:
            options = {"triton.cudagraphs": True}  # which is all that mode="reduce-overhead" sets
            self._run = torch.compile(self._loaded, dynamic=False, fullgraph=True, options=options)
        if self._model.training:
            rate, momentum, decay = RATES
            self._optimiser = torch.optim.SGD(self._loaded.parameters(), rate, momentum, weight_decay=decay, fused=True)

    def _compute(self, inputs):
        if not self._model.training:
            with torch.no_grad():
                return self._run(*inputs)
        self._optimiser.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=self._precision == "bf16"):
            losses = self._run(*inputs)
        first, *others = losses.values()
        sum(others, first).backward()
        return losses

    def configure(self):
        """Before any of its steps: PyTorch's settings belong to the process."""
        torch.backends.cudnn.benchmark = self._precision in self._tuned
        # At batch 128 in float32, the usual ten trials a layer take minutes for a net.
        torch.backends.cudnn.benchmark_limit = 3 if self._precision == "fp32" and self._model.batch > 1 else 10
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = self._precision != "fp32"

    def step(self, inputs=None):
        outputs = self._compute(inputs or self._inputs)
        if self._model.training:
            self._optimiser.step()
        return outputs

    def warm_up(self):
        """Returns the peak MiB of a step, without the first, whose trials take more."""
        self.configure()
        gc.collect()
        before = torch.cuda.memory_allocated()
        self._load()
        with torch._inductor.config.patch(freezing=not self._model.training):  # Dynamo reads it too
            self.step()
        torch.cuda.reset_peak_memory_stats()
        for _ in range(_WARM_UPS):
            self.step()
        self.wait()
        return (torch.cuda.max_memory_allocated() - before) / 2**20

    def from_numpy(self, pinned=False):
        outputs = self.step(self._uploaded(pinned))
        return None if self._model.training else {name: each.float().cpu().numpy() for name, each in outputs.items()}

    def results(self):
        self.configure()
        self._load()
        found = {name: each.detach().float() for name, each in self._compute(self._inputs).items()}
        learnt = self._names.items() if self._model.training else ()
        found |= {key: self._loaded.get_parameter(name).grad for key, name in learnt}
        del self._loaded, self._run, self._inputs
        return found


def errors(ours, eager, exact):
    """By "output" and "gradient", each side's distance from PyTorch in true float32."""
    for what, kind in ("output", str), ("gradient", tuple):
        if keys := [key for key in exact if isinstance(key, kind)]:
            *found, want = (torch.cat([side[key].reshape(-1) for key in keys]) for side in (ours, eager, exact))
            yield what, *(float((values - want).norm() / want.norm()) for values in found)
