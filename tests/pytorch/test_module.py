"""caffelite.torch.Module against PyTorch's own layers, and against differences in float64."""

import copy
import io
import pickle

import numpy as np
import pytest

import caffelite
from caffelite import TEST, TRAIN, ModelError

from ..layers.cases import CASES
from ..nets import ROOT, assert_close, build, conv, dense, inputs, layer, noise

torch = pytest.importorskip("torch")

from torch.nn import functional  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from caffelite.torch import Module, _runner  # noqa: E402

BLOCK = (
    inputs(x=(2, 3, 6, 6)),
    conv("c", "x", 4),
    layer("bn", "BatchNorm", "c", "c", "batch_norm_param { moving_average_fraction: 0.5 }"),
    layer("scale", "Scale", "c", "c", "scale_param { bias_term: true }"),
    layer("relu", "ReLU", "c", "c"),
    layer("pool", "Pooling", "c", "p", "pooling_param { pool: MAX kernel_size: 2 stride: 2 }"),
)
DROPOUT = layer("drop", "Dropout", "p", "p")
HEAD = dense("fc", "p", 5)
LOSS = inputs(label=(2,)) + layer("loss", "SoftmaxWithLoss", "fc label", "loss")
PLAIN = inputs(x=(2, 3)), dense("a", "x", 4), layer("tanh", "TanH", "a", "t"), dense("b", "t", 2)


def wrap(*layers, outputs=None, **options):
    return Module(build(*layers, force_backward=False, **options), outputs)


@pytest.fixture
def device(mode):
    if mode == "gpu" and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    torch.manual_seed(0)
    return torch.device("cuda", 0) if mode == "gpu" else torch.device("cpu")


@pytest.fixture
def random(device):
    def make(*shape, seed=0, dtype=torch.float32):
        return torch.from_numpy(noise(*shape, seed=seed)).to(device, dtype).requires_grad_()

    return make


def close(got, want, tolerance=2e-4, scale=1e-2):
    assert_close(got.detach().cpu().numpy(), want.detach().cpu().numpy(), tolerance, scale=scale)


def reference(module, x):
    """BLOCK and HEAD in PyTorch, in float64: the blobs c and fc."""
    w = {name: each.double() for name, each in module.state_dict(keep_vars=True).items()}
    c = functional.conv2d(x.double(), w["c_0"], w["c_1"], padding=1)
    stored = (None, None) if module.training else (w["bn_0"] / w["bn_2"], w["bn_1"] / w["bn_2"])
    c = functional.batch_norm(c, *stored, w["scale_0"], w["scale_1"], module.training).relu()
    return c, functional.linear(functional.max_pool2d(c, 2).flatten(1), w["fc_0"], w["fc_1"])


def agree(got, want, leaves):
    close(got, want)
    for ours, theirs in zip(torch.autograd.grad(got, leaves), torch.autograd.grad(want, leaves)):
        close(ours, theirs, scale=10)


def plain(module, x):
    return functional.linear(functional.linear(x, module.a_0, module.a_1).tanh(), module.b_0, module.b_1)


@pytest.mark.parametrize("outputs", [["fc"], ["loss"], ["c", "fc", "loss"], ["x", "p"]], ids=",".join)
def test_gradcheck(random, device, outputs):
    module = wrap(*BLOCK, DROPOUT, HEAD, LOSS, outputs=outputs, precision="fp64")
    x = torch.randn(2, 3, 6, 6, dtype=torch.float64, device=device, requires_grad=True)
    labels = [torch.tensor([1, 4], device=device)] * ("loss" in outputs)

    def call(x, *_):
        torch.manual_seed(1)
        return module(x, *labels)

    assert torch.autograd.gradcheck(call, (x, *module.parameters()), fast_mode=len(outputs) > 1, nondet_tol=1e-12)


def test_several_calls_at_any_batch_size_before_one_backward(random):
    module = wrap(*BLOCK, HEAD, outputs=["c", "fc"])
    for turn in range(4):  # on a GPU, later turns replay
        xs = [random(size, 3, 6, 6, seed=size + turn) for size in (3, 1, 3)]
        got, want = (
            sum(c.sin().sum() + fc.square().sum() for c, fc in map(call, xs))
            for call in (module, lambda x: reference(module, x))
        )
        agree(got, want, [*xs, *module.parameters()])
    assert module.bn_2.item() == pytest.approx(2 - 0.5**11)  # once for each call, and never in backward


def test_each_call_keeps_its_own_dropout_mask(random):
    module = wrap(inputs(p=(2, 50)), DROPOUT)
    for _ in range(3):
        xs = [torch.ones_like(random(4, 50)).requires_grad_() for _ in range(2)]
        ys = [module(x) for x in xs]
        sum(ys).sum().backward()
        assert not torch.equal(*ys) and set(ys[0].unique().tolist()) == {0, 2}
        assert all(torch.equal(x.grad, y) for x, y in zip(xs, ys))
    assert torch.equal(module.eval()(xs[0]), xs[0])


def test_eval_reads_the_statistics_that_training_left(random):
    module, x = wrap(*BLOCK, HEAD, phase=TEST), random(4, 3, 6, 6)
    assert not module.training
    for seed in range(4):
        module.train()(random(4, 3, 6, 6, seed=seed))
        before = module.eval().bn_0.clone()
        agree(module(x).square().sum(), reference(module, x)[1].square().sum(), [x, *module.parameters()])
        assert torch.equal(module.bn_0, before)
        close(torch.from_numpy(module.net.forward(x=noise(2, 3, 6, 6))["fc"]), module(random(2, 3, 6, 6)))
    got, want = module(x), reference(copy.deepcopy(module), x)[1]
    module.train()(x * 5)
    agree(got.square().sum(), want.square().sum(), [x])


def test_parameters_are_the_nets_memory(device):
    shared, frozen = 'param { name: "w" } param { lr_mult: 0 }', "param { lr_mult: 0 }"
    layers = dense("a.1", "x", 3, shared), dense("b", "a.1", 3, shared), layer("bn", "BatchNorm", "b", "n", frozen)
    module = Module(build(inputs(x=(2, 3)), *layers))
    learnt = {name: each.requires_grad for name, each in module.named_parameters()}
    assert learnt == {"a_1_0": True, "a_1_1": False, "b_1": False}
    assert [name for name, _ in module.named_buffers()] == ["bn_0", "bn_1", "bn_2"]
    blob = module.net.params["b"][0]
    assert module.a_1_0.data_ptr() == (blob.gpu_data.data.ptr if device.type == "cuda" else blob.data.ctypes.data)


def test_a_shared_parameter_gets_both_gradients_and_a_frozen_one_can_thaw(random):
    shared = 'param { name: "w" } param { lr_mult: 0 }'
    module, x = wrap(inputs(x=(2, 3)), dense("a", "x", 3, shared), dense("b", "a", 3, shared)), random(5, 3)
    module.b_1.requires_grad_()
    want = functional.linear(functional.linear(x, module.a_0, module.a_1), module.a_0, module.b_1)
    agree(module(x).square().sum(), want.square().sum(), [x, module.a_0, module.b_1])


def test_a_frozen_net_is_a_perceptual_loss(random):
    module, x = wrap(*BLOCK, HEAD, LOSS, outputs="c").requires_grad_(False), random(2, 3, 10, 8)
    assert module.inputs == ["x"] and not hasattr(module, "fc_0")
    target = module(random(2, 3, 10, 8, seed=1).detach())
    assert not target.requires_grad
    c = functional.conv2d(x.double(), module.c_0.double(), module.c_1.double(), padding=1)
    want = functional.batch_norm(c, None, None, training=True).relu()
    agree((module(x=x) - target).square().sum(), (want - target).square().sum(), [x])


def test_propagate_down_false_detaches_and_a_pick_has_no_gradient(random):
    stopped = dense("s", "x", 4, "propagate_down: false") + layer("sum", "Eltwise", "a s", "y")
    module, x = wrap(*PLAIN[:2], stopped, layer("best", "ArgMax", "y", "best"), outputs=["y", "best"]), random(2, 3)
    y, best = module(x)
    assert not best.requires_grad
    close(torch.autograd.grad(y.sum(), x)[0], module.a_0.sum(0).expand(2, 3))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_every_kind_of_write_reaches_the_next_pass(random, device, precision, tmp_path):
    module, x = wrap(*BLOCK, HEAD, precision=precision), random(2, 3, 6, 6)
    net, optimiser = module.net, torch.optim.SGD(module.parameters(), 0.5)
    module(x)
    first = copy.deepcopy(module.eval().state_dict())
    net.save(tmp_path / "first.caffemodel")

    def step():
        optimiser.zero_grad()
        module(x).square().mean().backward()
        before = net.params["fc"][1].data.copy()  # a look from the host must not cost the update
        optimiser.step()
        assert_close(net.params["fc"][1].data, before - 0.5 * module.fc_1.grad.cpu().numpy())

    def edit_through_the_net():
        net.params["c"][0].data[...] *= -1

    def copy_from():
        net.copy_from(tmp_path / "first.caffemodel")
        assert torch.equal(module.c_0, first["c_0"])

    writes = [
        step,
        lambda: module.load_state_dict(first),
        lambda: module.c_0.data.mul_(-2),
        lambda: module.load_state_dict(copy.deepcopy(first), assign=True),
        edit_through_the_net,
        copy_from,
    ]
    for write in writes:
        for _ in range(3):
            before = module(x)
        write()
        got, tolerance = module(x), 5e-2 if precision == "bf16" else 2e-4
        assert not torch.allclose(got, before)
        close(got, reference(module, x)[1], tolerance)
        assert np.array_equal(net.params["c"][0].data, module.c_0.detach().cpu().numpy())


def test_other_tensors_may_stand_in_for_the_weights(random, caplog):
    module, x = wrap(*PLAIN), random(2, 3)
    other, before = random(4, 3, seed=3), module.a_0.detach().clone()
    want = functional.linear(functional.linear(x, other, module.a_1).tanh(), module.b_0, module.b_1)
    agree(torch.func.functional_call(module, {"a_0": other}, (x,)).square().sum(), want.square().sum(), [x, other])
    assert torch.equal(module.a_0, before) and "no longer" not in caplog.text
    module.a_0.data = other.detach().clone()
    close(module(x), want)
    assert "a_0 is no longer in the net's memory" in caplog.text
    module.to(x.device)
    assert np.array_equal(module.net.params["a"][0].data, noise(4, 3, seed=3))


def test_a_graph_holds_its_runner_only_as_long_as_autograd_holds_the_graph(random, monkeypatch):
    module, x, built, subnet = wrap(*PLAIN), random(2, 3), [], _runner._subnet
    monkeypatch.setattr(_runner, "_subnet", lambda *arguments: built.append(1) or subnet(*arguments))
    losses = []
    for _ in range(3):
        losses.append(module(x).sum())
        losses[-1].backward()
        module(x)
    assert len(built) == 1
    with pytest.raises(RuntimeError, match="second time"):
        losses[0].backward()
    y = module(x).square().sum()
    first = torch.autograd.grad(y, [x, module.a_0], retain_graph=True)
    module(random(7, 3)).sum().backward()
    for ours, theirs in zip(torch.autograd.grad(y, [x, module.a_0]), first):
        close(ours, theirs)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_masks_again(random, reentrant):
    module = wrap(inputs(p=(2, 50)), DROPOUT)
    xs = [torch.ones_like(random(2, 50)).requires_grad_() for _ in range(2)]
    ys = [checkpoint(module, x, use_reentrant=reentrant) for x in xs]
    sum(ys).sum().backward()
    assert all(torch.equal(x.grad, y) for x, y in zip(xs, ys))


def test_inference_mode_leaves_it_usable(random):
    module, x = wrap(*PLAIN), random(2, 3)
    with torch.inference_mode():
        y = module(x)
    with torch.no_grad():
        close(module(x), y)
    close(y, plain(module, x))


def saved_and_loaded(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_has_a_net_of_its_own(random, duplicate):
    module, x = wrap(*BLOCK, HEAD), random(2, 3, 6, 6)
    want = module(x)
    twin = duplicate(module)
    close(twin(x), want)
    assert (module.bn_2.item(), twin.bn_2.item()) == (1, 1.5)
    twin.fc_0.data.zero_()
    assert not twin.net.params["fc"][0].data.any()
    close(twin(x), twin.fc_1.expand(2, 5))
    close(module(x), want)


def test_recurrent_layers_start_each_call_from_zeros(random):
    settings = 'recurrent_param { num_output: 3 weight_filler { type: "gaussian" } }'
    module = wrap(inputs(x=(3, 2, 2), on=(3, 2)), layer("lstm", "LSTM", "x on", "h", settings), precision="fp64")
    x = random(3, 2, 2, dtype=torch.float64)
    on = torch.ones(3, 2, device=x.device)
    assert torch.equal(module(x, on), module(x, on))
    assert torch.autograd.gradcheck(lambda x: module(x, on), x, nondet_tol=1e-12)


@caffelite.register_layer("CubeWithMemory")
class CubeWithMemory(caffelite.Layer):
    def setup(self, bottom, top):
        self.blobs.add_blob(1)
        self.blobs[0].data[...] = 2

    def reshape(self, bottom, top):
        top[0].reshape(bottom[0].shape)

    def forward(self, bottom, top):
        self.x = bottom[0].data.copy()
        top[0].data[...] = self.x**3 * self.blobs[0].data

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = top[0].diff * 3 * self.x**2 * self.blobs[0].data
        self.blobs[0].diff[...] += (top[0].diff * self.x**3).sum()


def test_a_users_layer_may_remember_its_call(random):
    module, xs = wrap(inputs(x=(2, 3)), layer("cube", "CubeWithMemory", "x", "y")), [random(2, 3), random(4, 3, seed=1)]
    for _ in range(2):
        module.cube_0.data.add_(1)
        agree(sum(module(x).sum() for x in xs), sum((x**3 * module.cube_0).sum() for x in xs), [*xs, module.cube_0])


def test_what_it_cannot_do_is_refused():
    module, x = wrap(*PLAIN), torch.ones(2, 3, requires_grad=True)
    refusals = {
        "second derivatives": lambda: torch.autograd.grad(module(x).sum(), x, create_graph=True),
        'precision="fp64"': lambda: torch.nn.Sequential(module).double(),
        "cannot move to meta": lambda: module.to("meta"),
        "shared memory": module.share_memory,
        r"takes the inputs \['x'\]": lambda: module(x, x),
        "is a ndarray": lambda: module(noise(2, 3)),
        "float64, which": lambda: module(x.double()),
        "layer 'a'": lambda: module(torch.ones(2, 4)),
        "no blob 'c'": lambda: Module(module.net, "c"),
        "none twice": lambda: Module(module.net, ["a", "a"]),
        "not a str": lambda: Module("net.prototxt"),
    }
    for message, call in refusals.items():
        with pytest.raises(ModelError, match=message):
            call()
    close(module.float().cpu()(x), plain(module, x))
    y = module(x)
    module.load_state_dict(module.state_dict())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    module.net.share_with(build(*PLAIN))
    with pytest.raises(ModelError, match="other blobs since"):
        module(x)


def test_it_moves_between_devices(gpu):
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    caffelite.set_mode_cpu()
    module = wrap(*BLOCK, HEAD)
    left_behind, optimiser = Module(module.net), torch.optim.SGD(module.parameters(), 0.01)
    for device in ("cuda", "cpu", "cuda"):
        x = torch.from_numpy(noise(2, 3, 6, 6)).to(device)
        torch.nn.Sequential(module).to(device)
        agree(module(x).square().sum(), reference(module, x)[1].square().sum(), list(module.parameters()))
        module(x).square().sum().backward()
        optimiser.step()
        assert np.array_equal(module.net.params["fc"][0].data, module.fc_0.detach().cpu().numpy())
    with pytest.raises(ModelError, match="another Module"):
        left_behind(x.cpu())


def test_it_follows_pytorchs_streams(gpu):
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    module, busy, results = wrap(*PLAIN), torch.ones(4096, 4096, device="cuda"), []
    torch.cuda.synchronize()
    for stream in [torch.cuda.Stream(), torch.cuda.Stream(), torch.cuda.default_stream()] * 3:
        with torch.cuda.stream(stream):
            x = (
                (busy @ busy @ busy)[:2, :3] / 4096**2 * len(results) / 9
            ).requires_grad_()  # ready long after the call
            ys = module(x), plain(module, x)
            results.append([(y, torch.autograd.grad(y.sum(), x)[0]) for y in ys])
    torch.cuda.synchronize()
    for ours, theirs in results:
        close(ours[0], theirs[0])
        close(ours[1], theirs[1])


def resnet50(precision):
    text = (ROOT / "models/resnet50/train_val.prototxt").read_text(encoding="utf-8")
    layers = [line for line in text.splitlines() if 'type: "Data"' not in line]
    source = inputs(data=(1, 3, 224, 224), label=(1,)) + "\n".join(layers)
    return Module(caffelite.Net.from_string(source, TRAIN, precision=precision), "loss")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_resnet50_trains_with_a_pytorch_optimiser(gpu, precision):
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    torch.manual_seed(0)
    module, losses = resnet50(precision), []
    images, labels = torch.randn(8, 3, 224, 224, device="cuda"), torch.arange(8, device="cuda")
    optimiser = torch.optim.SGD(module.parameters(), 0.002, momentum=0.5)
    for _ in range(10):
        optimiser.zero_grad()
        losses.append(module(images, labels))
        losses[-1].backward()
        optimiser.step()
    assert losses[-1].item() < 0.6 * losses[0].item(), [loss.item() for loss in losses]
    assert module.conv1_0.grad.any() and module.conv1_0.data_ptr() == module.net.params["conv1"][0].gpu_data.data.ptr


def is_repeatable_with_a_gradient(case):
    is_random = "stochastic" in case.name or ("dropout" in str(case).lower() and case.phase == TRAIN)
    return case.differentiable and case.shapes and case.tops and case.kind != "Accuracy" and not is_random


@pytest.mark.parametrize("case", [*filter(is_repeatable_with_a_gradient, CASES)], ids=str)
def test_a_layer_gives_the_gradients_that_it_gives_in_a_net(case):
    net, arrays, top = case.net("fp64"), case.inputs(), case.tops.split()[0]
    module = Module(copy.deepcopy(net), top)
    xs = {name: torch.tensor(arrays[name], dtype=torch.float64, requires_grad=True) for name in module.inputs}
    y = module(**xs)
    net.forward()
    assert_close(y.detach(), net.blobs[top].data, 1e-12)
    net.blobs[top].diff[...] = dy = noise(*y.shape, seed=5)
    net.backward()
    y.backward(torch.tensor(dy))
    for name, x in xs.items():
        assert_close(x.grad, net.blobs[name].diff, 1e-12, name)
    for name, each in module.named_parameters():
        assert_close(each.grad, net.params["op"][int(name.removeprefix("op_"))].diff, 1e-12, name)
