"""examples/gpt2.py on a tiny random model, and the commands of models/gpt."""

import json
import re
import runpy
import shutil
import sys

import numpy as np
import pytest

import caffelite

from .nets import ROOT, assert_close, noise
from .solvers.runs import CAFFELITE, finish

CONFIG = {"n_embd": 8, "n_head": 2, "n_layer": 2, "n_positions": 12, "vocab_size": 11}
LINEAR = {"attn.c_attn": (8, 24), "attn.c_proj": (8, 8), "mlp.c_fc": (8, 32), "mlp.c_proj": (32, 8)}


@pytest.fixture(scope="module")
def gpt2():
    return runpy.run_path(str(ROOT / "examples/gpt2.py"))


@pytest.fixture(scope="module")
def tensors():
    modules = {
        f"h.{at}.{name}": shape for at in (0, 1) for name, shape in (LINEAR | {"ln_1": (8,), "ln_2": (8,)}).items()
    }
    shapes = {"wte.weight": (11, 8), "wpe.weight": (12, 8)}
    for name, shape in (modules | {"ln_f": (8,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    return {f"transformer.{name}": noise(*shape, seed=seed) / 2 for seed, (name, shape) in enumerate(shapes.items())}


def logits_in_numpy(tensors, tokens):
    def held(name):
        return tensors[f"transformer.{name}"].astype(float)

    def norm(name, x):
        normal = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        return normal * held(f"{name}.weight") + held(f"{name}.bias")

    def linear(name, x):
        return x @ held(f"{name}.weight") + held(f"{name}.bias")

    x = held("wte.weight")[tokens] + held("wpe.weight")[: len(tokens)]
    for h in "h.0", "h.1":
        q, k, v = linear(f"{h}.attn.c_attn", norm(f"{h}.ln_1", x)).reshape(-1, 3, 2, 4).transpose(1, 2, 0, 3)
        shares = np.tril(np.exp(q @ k.swapaxes(1, 2) / 2))
        x = x + linear(f"{h}.attn.c_proj", np.hstack(shares / shares.sum(2, keepdims=True) @ v))
        y = linear(f"{h}.mlp.c_fc", norm(f"{h}.ln_2", x))
        x = x + linear(f"{h}.mlp.c_proj", y / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (y + 0.044715 * y**3))))
    return norm("ln_f", x) @ held("wte.weight").T


def greedy(tensors, tokens, count):
    for _ in range(count):
        tokens = [*tokens, int(logits_in_numpy(tensors, tokens)[-1].argmax())]
    return tokens


def test_gpt2_gives_the_logits_and_the_greedy_continuation(mode, gpt2, tensors):
    net, prompt = gpt2["build"](CONFIG, tensors), [3, 10, 0, 7]
    assert_close(gpt2["logits"](net, prompt), logits_in_numpy(tensors, prompt), 1e-4)
    assert prompt + gpt2["continuation"](net, CONFIG, prompt, 8) == greedy(tensors, prompt, 8)


def test_gpt2_refuses_a_bad_token_and_too_many(gpt2, tensors):
    net = gpt2["build"](CONFIG, tensors)
    with pytest.raises(caffelite.DataError, match=r"layer 'wte'.*index 11 is not a whole number from 0 to 10"):
        gpt2["logits"](net, [3, 11])
    with pytest.raises(ValueError, match="cannot add 11 tokens to the prompt's 2: 12 fit"):
        gpt2["continuation"](net, CONFIG, [3, 4], 11)


def test_gpt2_reads_a_folder(tensors, tmp_path):
    _, storing, tokenizers = map(pytest.importorskip, ("huggingface_hub", "safetensors.numpy", "tokenizers"))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{at}": at for at in range(11)}))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    command = sys.executable, ROOT / "examples/gpt2.py", tmp_path, "w3 w7", "--tokens", "4"
    assert "has no model.safetensors" in finish(*command, status=1).stderr
    storing.save_file(tensors, tmp_path / "model.safetensors")
    assert finish(*command).stdout.split() == [f"w{at}" for at in greedy(tensors, [3, 7], 4)]


def test_the_character_model_learns_a_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = shutil.copytree(ROOT / "models/gpt", tmp_path / "models/gpt", ignore=shutil.ignore_patterns("snapshot_*"))
    (tmp_path / "text").write_text("too short")
    assert "has 9 bytes" in finish(sys.executable, folder / "prepare.py", "text", status=2).stderr
    (tmp_path / "text").write_bytes("\ufeff".encode() + "déjà vu\r\n".encode() * 200)
    finish(sys.executable, folder / "prepare.py", "text")
    solver = (folder / "solver.prototxt").read_text()
    for field, value in {"max_iter": 12, "rampup_interval": 2, "test_iter": 1, "test_interval": 12}.items():
        solver = re.sub(rf"{field}: \d+", f"{field}: {value}", solver)
    (tmp_path / "solver").write_text(solver)
    net = folder / "train_test.prototxt"
    net.write_text(net.read_text().replace("batch_size: 16", "batch_size: 2"))
    log = finish(*CAFFELITE, "train", "-solver", "solver").stderr
    first, last = map(float, re.findall(r"Test net output #0: loss = (\S+)", log))
    assert first > 5 and last < 2  # the bytes' frequencies alone give 2.16
    sampled = finish(
        sys.executable, folder / "sample.py", folder / "snapshot_iter_12.caffemodel", "vu", "--tokens", "70"
    )
    assert sampled.stdout.startswith("vu") and len(sampled.stdout) > 20
