"""What is done to a prototxt's text before protobuf parses it."""

import re
from collections import Counter

from . import caffe_pb2

_STRING_OR_COMMENT = r""""(?:[^"\\\n]|\\.)*+"?|'(?:[^'\\\n]|\\.)*+'?|#.*"""
_LAYER_OPENING = re.compile(r"\b(layers?)\s*+:?\s*+[{<]")
_SOLVERS_STRINGS = "|".join(f.name for f in caffe_pb2.SolverParameter.DESCRIPTOR.fields if f.type == f.TYPE_STRING)
# One word, with no mark of a template, a list, a curly quote or the next field's name.
_BARE_WORD = r"""[^\s"'#{}<>\[\]$%@;\u2018-\u201f\ufffd]++(?<![:,])(?!\S)"""
_SOLVERS_TOKEN = re.compile(
    rf"{_STRING_OR_COMMENT}|(?P<opens>[{{<])|(?P<closes>[}}>])"
    rf"|\b(?P<field>(?:{_SOLVERS_STRINGS})[ \t]*+:[ \t]*+)(?P<word>{_BARE_WORD})"
)


def line_past_limit(text: str, most_layers: int) -> int | None:
    """Where a net has one layer too many, found far sooner than by parsing. Layers in a list [...] are not seen."""
    if text.count("layer") <= most_layers:
        return None
    code = re.sub(_STRING_OR_COMMENT, "", text)
    counts: Counter[str] = Counter()  # by spelling, because V0 has a `layer` inside each `layers`
    for found in _LAYER_OPENING.finditer(code):
        counts[found[1]] += 1
        if counts[found[1]] > most_layers:
            return code.count("\n", 0, found.start()) + 1
    return None


def quote_bare_strings(solver_text: str) -> str:
    """MyCaffe writes a solver's strings with no quotes. Inner blocks stay as they are: there `type` may be an enum."""
    depth = 0

    def quoted(token: re.Match[str]) -> str:
        nonlocal depth
        depth += bool(token["opens"]) - bool(token["closes"])
        return f'{token["field"]}"{token["word"]}"' if token["word"] and not depth else token[0]

    return _SOLVERS_TOKEN.sub(quoted, solver_text)
