"""Train the language model on a text, and report its held-out perplexity beside a unigram model's."""

import argparse
import ast
import collections
import math
import re
import sysconfig
import tempfile
from pathlib import Path

import numpy as np
from tqdm import tqdm

import caffelite

HERE = Path(__file__).parent
PASSAGE = 200  # every tenth passage of this many words is held out
UNKNOWN = "<unknown>"


def standard_library_text() -> str:
    """The docstrings of Python's own top-level modules."""
    documented = ast.Module, ast.ClassDef, ast.FunctionDef
    modules = (ast.parse(path.read_bytes()) for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    nodes = (node for module in modules for node in ast.walk(module) if isinstance(node, documented))
    return "\n".join(ast.get_docstring(node) or "" for node in nodes)


def examples(words: list[str], size: int, order: int) -> tuple[list[str], np.ndarray, np.ndarray]:
    """The vocabulary, then the training and the held-out n-grams. Rarer words all become the first entry."""
    held_out = np.arange(len(words)) // PASSAGE % 10 == 9
    counts = collections.Counter(word for word, hidden in zip(words, held_out) if not hidden)
    vocabulary = [UNKNOWN, *(word for word, _ in counts.most_common(size - 1))]
    numbers = {word: number for number, word in enumerate(vocabulary)}
    grams = np.lib.stride_tricks.sliding_window_view([numbers.get(word, 0) for word in words], order)
    return vocabulary, grams[~held_out[order - 1 :]], grams[held_out[order - 1 :]]


def train(net: caffelite.Net, grams: np.ndarray, epochs: int) -> None:
    context, word = net.blobs["context"], net.blobs["word"]
    sgd, random = caffelite.SGD(net, 0.2, momentum=0.9, weight_decay=3e-5), np.random.default_rng(0)
    size = word.count
    steps = epochs * math.ceil(len(grams) / size)
    batches = (
        part for _ in range(epochs) for part in np.split(random.permutation(grams), range(size, len(grams), size))
    )
    for step, batch in enumerate(tqdm(batches, total=steps, unit="step", ncols=79, disable=None)):
        for blob, values in (context, batch[:, :-1]), (word, batch[:, -1]):
            blob.reshape(values.shape)
            blob.data[...] = values
        # The loss is a mean, so a short last batch would otherwise weigh too much.
        sgd.learning_rate = 0.2 * (1 - step / steps) * len(batch) / size
        sgd.step()


def perplexity(weights: Path, grams: np.ndarray) -> float:
    net, total = caffelite.Net(HERE / "deploy.prototxt", caffelite.TEST, weights=weights), 0.0
    for batch in np.array_split(grams, math.ceil(len(grams) / 1024)):
        net.blobs["context"].reshape(batch[:, :-1].shape)
        total -= np.log(net.forward(context=batch[:, :-1])["prob"][np.arange(len(batch)), batch[:, -1]]).sum(
            dtype=float
        )
    return math.exp(total / len(grams))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="a UTF-8 text file; by default, Python's own docstrings")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="keep cslm.caffemodel and vocabulary.txt there")
    options = parser.parse_args()
    try:
        text = options.text.read_text(encoding="utf-8-sig") if options.text else standard_library_text()
        if options.save:
            options.save.mkdir(parents=True, exist_ok=True)
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"{options.text or options.save}: {error}")
    words = re.findall(r"\w+|[^\w\s]", text.lower())
    if len(words) < 10 * PASSAGE:
        parser.error(f"{options.text} has {len(words)} words; holding some out takes at least {10 * PASSAGE}")
    if options.gpu:
        caffelite.set_mode_gpu()
    caffelite.set_random_seed(0)
    net = caffelite.Net(HERE / "train.prototxt", caffelite.TRAIN)
    vocabulary, training, held_out = examples(words, net.params["output"][1].count, net.blobs["context"].channels + 1)
    print(f"{len(training)} words to train on, {len(held_out)} held out, a vocabulary of {len(vocabulary)}", flush=True)
    train(net, training, options.epochs)
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.save or Path(scratch)
        net.save(folder / "cslm.caffemodel")
        (folder / "vocabulary.txt").write_text("\n".join(vocabulary) + "\n", encoding="utf-8")
        ours = perplexity(folder / "cslm.caffemodel", held_out)
    counts = np.bincount(training[:, -1], minlength=len(vocabulary)) + 1
    unigram = math.exp(-np.log(counts[held_out[:, -1]] / counts.sum()).mean())
    print(f"Held-out perplexity: {ours:.1f}; unigram model: {unigram:.1f}")


if __name__ == "__main__":
    main()
