"""Continue a prompt with GPT-2, taking the likeliest token each time.

    pip install huggingface_hub safetensors tokenizers
    python examples/gpt2.py distilbert/distilgpt2 "The capital of France is" --tokens 20

MODEL is a name on Hugging Face, or a folder with config.json, model.safetensors and tokenizer.json.
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np

import caffelite as caffe
from caffelite import layers as L

FILES = "config.json", "model.safetensors", "tokenizer.json"
IS_TANH = {"gelu_new": True, "gelu_pytorch_tanh": True, "gelu": False}
ASSUMED = {"model_type": "gpt2", "scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False}


def describe(config: dict) -> str:
    """The prototxt. It spells the blocks out, because a TransformerBlock's norms have no gain or bias."""
    for key, value in ASSUMED.items():
        if config.get(key, value) != value:
            raise ValueError(f"config.json has {key} {config[key]!r}; GPT-2's is {value!r}")
    if (activation := config.get("activation_function", "gelu_new")) not in IS_TANH:
        raise ValueError(f"config.json has activation_function {activation!r}; it must be one of {', '.join(IS_TANH)}")
    n, width = caffe.NetSpec(), config["n_embd"]

    def add(name, top):
        n[name] = top
        return top

    def norm(name, x):
        normal = add(f"{name}.norm", L.LayerNorm(x, epsilon=config.get("layer_norm_epsilon", 1e-5)))
        return add(name, L.Scale(normal, axis=2, bias_term=True))

    n.tokens, n.positions = (L.Input(shape={"dim": [1, 1]}) for _ in range(2))
    table = {"num_output": width, "bias_term": False}
    tied = [{"name": "wte"}] if config.get("tie_word_embeddings", True) else []
    n.wte = L.Embed(n.tokens, input_dim=config["vocab_size"], param=tied, **table)
    n.wpe = L.Embed(n.positions, input_dim=config["n_positions"], **table)
    x = add("embedded", L.Eltwise(n.wte, n.wpe))
    for h in (f"h.{index}" for index in range(config["n_layer"])):
        y = add(f"{h}.attn", L.CausalSelfAttention(norm(f"{h}.ln_1", x), heads=config["n_head"], embed=width))
        x = add(f"{h}.attended", L.Eltwise(x, y))
        inner = config.get("n_inner") or 4 * width
        y = add(f"{h}.mlp.c_fc", L.InnerProduct(norm(f"{h}.ln_2", x), num_output=inner, axis=2))
        y = add(f"{h}.mlp.act", L.GELU(y, enable_bert_version=IS_TANH[activation]))
        x = add(h, L.Eltwise(x, add(f"{h}.mlp.c_proj", L.InnerProduct(y, num_output=width, axis=2))))
    n.lm_head = L.InnerProduct(norm("ln_f", x), num_output=config["vocab_size"], axis=2, bias_term=False, param=tied)
    return str(n.to_proto())


def build(config: dict, tensors: dict[str, np.ndarray]) -> caffe.Net:
    net = caffe.Net.from_string(describe(config), keep=[])
    tensors = {key.removeprefix("transformer."): array for key, array in tensors.items()}
    if config.get("tie_word_embeddings", True):
        tensors["lm_head.weight"] = tensors["wte.weight"]
    for name, blobs in net.params.items():
        modules = [f"{name}.c_attn", f"{name}.c_proj"] if name.endswith("attn") else [name]
        for key, blob in zip((f"{module}.{kind}" for module in modules for kind in ("weight", "bias")), blobs):
            array = tensors[key].T if ".c_" in key else tensors[key]  # those are stored as (inputs, outputs)
            if array.shape != blob.shape:
                raise ValueError(f"{key} has shape {tensors[key].shape}, which does not fit config.json")
            blob.data[...] = array
    return net


def logits(net: caffe.Net, tokens: list[int]) -> np.ndarray:
    """A row for each token, which scores the next."""
    for name in net.inputs:
        net.blobs[name].reshape(1, len(tokens))
    return net.forward(tokens=np.array([tokens]), positions=np.arange(len(tokens))[None])["lm_head"][0]


def continuation(net: caffe.Net, config: dict, prompt: list[int], count: int) -> list[int]:
    """It stops early at the end-of-text token."""
    if not prompt:
        raise ValueError("the prompt is empty")
    if count < 0 or len(prompt) + count > config["n_positions"]:
        raise ValueError(f"cannot add {count} tokens to the prompt's {len(prompt)}: {config['n_positions']} fit in all")
    tokens = list(prompt)
    for _ in range(count):
        if (best := int(logits(net, tokens)[-1].argmax())) == config.get("eos_token_id"):
            break
        tokens.append(best)
    return tokens[len(prompt) :]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("prompt", metavar="PROMPT")
    parser.add_argument("--tokens", type=int, default=20, help="how many to add (default: 20)")
    parser.add_argument("--gpu", action="store_true")
    options = parser.parse_args()
    sys.stdout.reconfigure(errors="backslashreplace")  # on Windows, a pipe takes only one code page
    try:
        from huggingface_hub import snapshot_download
        from safetensors import SafetensorError
        from safetensors.numpy import load_file
        from tokenizers import Tokenizer
    except ImportError as error:
        sys.exit(f"{error}: pip install huggingface_hub safetensors tokenizers")
    try:
        if options.gpu:
            caffe.set_mode_gpu()
        if not (folder := Path(options.model)).is_dir():
            print(f"{options.model} is no folder, so it is looked up on Hugging Face", file=sys.stderr)
            folder = Path(snapshot_download(options.model, allow_patterns=list(FILES)))
        if missing := [name for name in FILES if not (folder / name).is_file()]:
            raise ValueError(f"has no {' and no '.join(missing)}")
        config = json.loads((folder / "config.json").read_bytes())
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        if hasattr(tokenizer, "compile"):  # from tokenizers 1.0; transformers may hold it at an older one
            tokenizer = tokenizer.compile()
        net, prompt = build(config, load_file(folder / "model.safetensors")), tokenizer.encode(options.prompt).ids
        print(tokenizer.decode(prompt + continuation(net, config, prompt, options.tokens), skip_special_tokens=False))
    except KeyError as error:
        sys.exit(f"{options.model}: is not a whole GPT-2: it lacks {error}")
    except (OSError, ValueError, SafetensorError, caffe.CaffeliteError) as error:
        sys.exit(f"{options.model}: {error}")


if __name__ == "__main__":
    main()
