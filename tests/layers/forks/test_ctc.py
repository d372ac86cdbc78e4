import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import caffelite

from ...nets import assert_close, noise
from .running import assert_matches_pytorch, one_layer, output, zeros

rows = st.lists(st.lists(st.integers(0, 3), min_size=4, max_size=4), min_size=1, max_size=3)


def pytorchs(torch, scores, labels, steps, blank):
    flat, lengths = torch.tensor([*itertools.chain(*labels)], dtype=torch.long), list(map(len, labels))
    return torch.nn.functional.ctc_loss(scores.log_softmax(2), flat, steps, lengths, blank, "sum") / len(labels)


@pytest.mark.parametrize(("kind", "field"), [("CtcLoss", "blank_label"), ("WarpCTCLoss", "blank_index")])
def test_losses_match_pytorch(mode, kind, field):
    torch = pytest.importorskip("torch")

    @settings(max_examples=15)
    @given(rows, st.integers(-1, 3), st.integers(7, 12))
    def check(padded, blank, steps):
        net = one_layer(
            kind, f"ctc_loss_param {{ {field}: {blank} }}", x=3 * noise(steps, len(padded), 4), label=padded
        )
        labels = [[item for item in row if item != blank % 4] for row in padded]
        assert_matches_pytorch(torch, net, lambda x, _: pytorchs(torch, x, labels, [steps] * len(labels), blank % 4))

    check()


def test_streams_of_their_own_lengths_match_pytorch(mode):
    torch, steps, labels = pytest.importorskip("torch"), [300, 5, 2], [[1, 2, 2], [3, 3, 3], []]
    padded = [[1, 3, -1], [2, 3, -1], [2, 3, -1]]
    net = one_layer("WarpCTCLoss", x=9 * noise(300, 3, 4), steps=steps, lengths=[3, 3, 0], label=padded)
    assert_matches_pytorch(torch, net, lambda x, *_: pytorchs(torch, x, labels, steps, 0))


def test_classes_that_are_ruled_out(mode):
    x = np.float32([[[0, 0, -np.inf]]] * 2)
    net = one_layer("CtcLoss", x=x, label=[[1]])
    assert_close(net.forward()["y"], -np.log(3 / 4))
    assert np.isfinite(net.backward()["x"]).all()
    assert output("CtcLoss", x=x, label=[[2]]) == np.inf
    assert np.isnan(output("CtcLoss", x=x * np.nan, label=[[1]]))


@pytest.mark.parametrize(
    ("kind", "arrays", "message"),
    [
        ("CtcLoss", {"label": [[1, 0, 0, 0], [1, 2, 1, 2]]}, "4 labels of stream 1 are too long for its 3 steps"),
        ("WarpCTCLoss", {"label": [[1, 1, 2], [1, 0, 0]]}, "3 labels of stream 0 are too long.*need 4"),
        ("CtcLoss", {"label": [[1], [4]]}, "label 4 of stream 1 is not a whole number from 0 to 3"),
        ("CtcLoss", {"label": [[1.5], [1]]}, "label 1.5 of stream 0"),
        ("CtcLoss", {"label": [[np.nan], [1]]}, "label nan of stream 0"),
        ("WarpCTCLoss", {"label": [[1], [-1]]}, "label -1 of stream 1.*padded with the blank, 0"),
        ("CTCGreedyDecoder", {"label": [[1], [9]]}, "label 9 of stream 1"),
        ("WarpCTCLoss", {"steps": [3, 4], "lengths": [1, 1], "label": [[1, 1]]}, "number of steps 4 of stream 1"),
        ("WarpCTCLoss", {"steps": [3, 3], "lengths": [2, 1], "label": [[1, 1]]}, "number of labels 2 of stream 0"),
        ("WarpCTCLoss", {"steps": [3, 3], "lengths": [1, 1], "label": [[1, 0]]}, "label 0 of stream 1 is the blank"),
    ],
)
def test_bad_labels(mode, kind, arrays, message):
    with pytest.raises(caffelite.DataError, match=f"'op'.*{message}"):
        output(kind, x=noise(3, 2, 4), **arrays)


@pytest.mark.parametrize(
    ("kind", "own", "shapes", "message"),
    [
        ("CtcLoss", "ctc_loss_param { alphabet_size: 5 }", {}, "alphabet_size is 5.*4 classes"),
        ("CtcLoss", "ctc_loss_param { time_step: 4 }", {}, "time_step is 4.*3 steps"),
        ("CtcLoss", "ctc_loss_param { blank_label: 4 }", {}, "blank_label is 4"),
        ("CtcLoss", "ctc_loss_param { blank_index: 1 }", {}, "no field 'blank_index'"),
        ("CtcLoss", "", {"x": (3, 2)}, r"scores of shape \(steps, streams, classes\)"),
        ("WarpCTCLoss", "", {"label": (3, 2)}, r"labels of shape \(2, longest\)"),
        ("WarpCTCLoss", "", {"third": (3, 2)}, "has 3 bottoms"),
        ("CTCGreedyDecoder", "", {"label": (5, 2)}, r"markers of shape \(3, 2\) or"),
        ("CTCGreedyDecoder", "", {"x": (2, 2, 4)}, "could hold markers or labels"),
    ],
)
def test_bad_settings(kind, own, shapes, message):
    with pytest.raises(caffelite.ModelError, match=f"'op'.*{message}"):
        one_layer(kind, own, **zeros(**{"x": (3, 2, 4), "label": (2, 2)} | shapes))


def spelling(paths):
    return np.eye(4)[np.transpose(paths)]


def test_the_decoder_drops_repeats_and_then_blanks(mode):
    x = spelling([[1, 1, 0, 1, 3], [0, 0, 2, 2, 0]])
    assert output("CTCGreedyDecoder", x=x)[:, :, 0, 0].tolist() == [[1, 1, 3, -1, -1], [2, -1, -1, -1, -1]]
    own = "ctc_decoder_param { ctc_merge_repeated: false blank_index: 1 }"
    assert output("CTCGreedyDecoder", own, x=x)[:, :, 0, 0].tolist() == [[0, 3, -1, -1, -1], [0, 0, 2, 2, 0]]


def test_with_markers_a_stream_may_end_early_and_the_blank_is_last(mode):
    arrays = {
        "x": spelling([[1, 1, 0, 1, 3], [0, 3, 0, 2, 1]]),
        "marks": np.transpose([[0, 1, 1, 1, 1], [1, 1, 1, 0, 1]]),
    }
    assert output("CTCGreedyDecoder", **arrays)[:, :, 0, 0].tolist() == [[1, 0, 1, -1, -1], [0, 0, -1, -1, -1]]
    assert one_layer("CTCGreedyDecoder", tops="y cost", **arrays).forward()["cost"].ravel().tolist() == [-5, -3]


def distance(a, b):
    if not (a and b):
        return len(a + b)
    return min(distance(a[1:], b) + 1, distance(a, b[1:]) + 1, distance(a[1:], b[1:]) + (a[0] != b[0]))


def test_the_decoders_accuracies(mode):
    @settings(max_examples=40)
    @given(st.lists(st.lists(st.integers(0, 3), min_size=11, max_size=11), min_size=1, max_size=3))
    def check(drawn):
        paths, labels = np.split(np.array(drawn), [5], axis=1)
        found = [[item for item, _ in itertools.groupby(path) if item] for path in paths]
        pairs = list(zip(found, ([item for item in row if item] for row in labels)))
        items = 1 - np.mean([distance(a, b) / max(len(a), len(b), 1) for a, b in pairs])
        got = output("CTCGreedyDecoder", x=spelling(paths), label=labels)
        assert_close(got, np.reshape([items, np.mean([a == b for a, b in pairs])], (1, 2, 1, 1)), scale=1)

    check()
