import pytest
from hypothesis import given
from hypothesis import strategies as st

import caffelite
from caffelite import ModelError
from caffelite.proto import caffe_pb2, text
from caffelite.proto.scanning import line_past_limit

ONE_LAYER_EACH = [
    "layer { }",
    "layer\n{\n} # layer { layer {",
    'layer: < name: "layer { \\" # layer {" >',
    "layer { python_param { layer: 'layer {' } }",
]


def solver(written):
    text.parse_message(written, "solver", param := caffe_pb2.SolverParameter())
    return param


@given(st.lists(st.sampled_from(ONE_LAYER_EACH), max_size=8), st.integers(1, 6))
def test_layers_are_counted_as_the_parser_counts_them(layers, most):
    lines = text.parse_prototxt("\n".join(layers), "net").layer_lines
    assert line_past_limit("\n".join(layers), most) == (lines[most] if len(lines) > most else None)


def test_a_v0_layer_counts_once():
    assert line_past_limit("layers { layer { } }\n" * 3, 3) is None
    assert line_past_limit("layers { layer { } }\n" * 4, 3) == 4


def test_too_many_layers_are_refused_before_any_is_parsed():
    with pytest.raises(ModelError, match=f":{text.MOST_LAYERS + 1}: has more layers than the limit"):
        caffelite.Net.from_string("layer { no_such_field: 1 }\n" * (text.MOST_LAYERS + 1))


def test_layers_in_a_list_count_too(monkeypatch):
    monkeypatch.setattr(text, "MOST_LAYERS", 3)
    with pytest.raises(ModelError, match="more layers than the limit"):
        caffelite.Net.from_string("layer: [{}, {}, {}, {}]\n")


@given(st.from_regex(r"[\w./-]+", fullmatch=True), st.sampled_from([" ", "\n", "\r\n", " # type: x's {\n"]))
def test_a_solvers_strings_need_no_quotes(word, gap):
    inline = 'net_param { layers { type: RELU name: "} type: a" } }'
    written = gap.join(["lr_policy: inv", inline, f"snapshot_prefix:{word}", "net: 'type: b'", "weights: a,b"])
    net = {"layers": [{"type": "RELU", "name": "} type: a"}]}
    assert solver(written) == caffe_pb2.SolverParameter(
        lr_policy="inv", net_param=net, snapshot_prefix=word, net="type: b", weights=["a,b"]
    )


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("net: ${NET}", "placeholder"),
        ("net: <NET>", "placeholder"),
        ("net: \u201ca\u201d", "curly quotes"),
        ("net: C:\\nets\\a", "Windows path"),
        ("net: max_iter: 3", "Expected string"),
        ("net:\nmax_iter: 3", "Expected string"),
    ],
)
def test_what_is_no_bare_string_is_still_refused(written, message):
    with pytest.raises(ModelError, match=message):
        solver(written)
