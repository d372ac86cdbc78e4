"""Strategies that damage valid models, and the one thing that must hold for whatever comes out."""

import contextlib
import math
import os
import re

from google.protobuf.descriptor import FieldDescriptor as Field
from hypothesis import Phase, settings
from hypothesis import strategies as st

import caffelite

# For a long run by hand: CAFFELITE_FUZZ=100 pytest tests/faults
EFFORT = int(os.environ.get("CAFFELITE_FUZZ", "1"))

# Sizes are small, or so large that no machine grants them. Those in between would be honest work.
_SMALL = [0, 1, 2, 3, 4, 5, 7]
_FLOATS = [0.0, 1.0, -1.0, 0.5, 2.0, 1e-40, 3e38, -3e38, math.inf, -math.inf, math.nan]
_SCALARS = {
    Field.CPPTYPE_UINT32: [*_SMALL, 2**31, 2**32 - 1],
    Field.CPPTYPE_UINT64: [*_SMALL, 2**40, 2**64 - 1],
    Field.CPPTYPE_INT32: [*_SMALL, -1, -2, -5, 2**31 - 1, -(2**31)],
    Field.CPPTYPE_INT64: [*_SMALL, -1, -2, 2**40, 2**63 - 1, -(2**63)],
    Field.CPPTYPE_FLOAT: _FLOATS,
    Field.CPPTYPE_DOUBLE: _FLOATS,
    Field.CPPTYPE_BOOL: [False, True],
    Field.CPPTYPE_STRING: ["", "x", "y", "gaussian", "uniform", "xavier", "bilinear", "positive_unitball", "\0"],
}
_WORDS = [
    "",
    "{",
    "}",
    ":",
    '"',
    "'",
    "#",
    "\\",
    "[",
    "]",
    "<",
    ",",
    "-",
    "\n",
    "\0",
    "\u201c",
    "\xa0",
    "layer",
    "layers",
]
_WORDS += ["0", "-1", "1.5", "nan", "1e99", "9" * 30, "true", "TEST", '""', '"x"', '"\\xff"', '"\\N{"', "[a.b]"]
_MOST_VALUES = 2**20

shapes = st.lists(st.sampled_from([0, 1, 1, 2, 2, 3, 4, 5]), max_size=5)
floats = st.sampled_from(_FLOATS)


def examples(count):
    return settings(max_examples=count * EFFORT, phases=[Phase.generate])  # the cases are small without shrinking


def only_our_errors():
    return contextlib.suppress(caffelite.CaffeliteError)


def is_affordable(net):
    """A huge blob that the system happens to grant would take minutes to fill."""
    blobs = [*net.blobs.values(), *(blob for blobs in net.params.values() for blob in blobs)]
    return all(not _MOST_VALUES < blob.count < 2**39 for blob in blobs)


def mutate_field(draw, message, names=None):
    """Set, repeat or clear one field of the message, or of one inside it, as its descriptor allows."""
    field = message.DESCRIPTOR.fields_by_name[draw(st.sampled_from(names or list(message.DESCRIPTOR.fields_by_name)))]
    held = getattr(message, field.name)
    is_repeated = hasattr(held, "extend")
    if draw(st.integers(0, 7)) == 7:
        message.ClearField(field.name)
    elif field.message_type:
        if is_repeated:
            held = draw(st.sampled_from(list(held))) if held and draw(st.booleans()) else held.add()
        if held.DESCRIPTOR.fields:
            mutate_field(draw, held)
    else:
        known = [value.number for value in field.enum_type.values] if field.enum_type else _SCALARS[field.cpp_type]
        values = st.sampled_from([b"", b"\xff"] if field.type == Field.TYPE_BYTES else known)
        if not is_repeated:
            setattr(message, field.name, draw(values))
        elif held and draw(st.booleans()):
            held[draw(st.integers(0, len(held) - 1))] = draw(values)
        else:
            held[:] = draw(st.lists(values, min_size=1, max_size=4))


@st.composite
def damaged_text(draw, text):
    """Words replaced, repeated or moved, and perhaps the end cut off."""
    words = re.findall(r'"[^"]*"|[\w.-]+|\s+|.', text)
    places = st.sampled_from([at for at, word in enumerate(words) if word.strip()])
    for _ in range(draw(st.integers(1, 2))):
        at = draw(places)
        alike = [
            word for word in words if word[:1].isdigit() == words[at][:1].isdigit() and word[:1] == '"' == words[at][:1]
        ]
        new = draw(st.sampled_from(alike or _WORDS) | st.sampled_from(_WORDS) | st.sampled_from(words))
        words[at] = new + words[at] * (draw(st.integers(0, 3)) == 3)
    return "".join(words[: draw(places)] if draw(st.integers(0, 9)) == 9 else words)


@st.composite
def damaged_bytes(draw, content):
    """Bytes overwritten, dropped or added, and perhaps the end cut off."""
    content, random = bytearray(content), draw(st.randoms(use_true_random=True))
    for _ in range(random.randint(1, 3)):
        at, byte = random.randrange(len(content)), random.choice([0, 1, 0x7F, 0x80, 0xFF, random.randrange(256)])
        content[at : at + random.choice([1, 1, 1, 1, 0, 4])] = [byte]
    return bytes(content[: random.randrange(len(content))] if random.random() < 0.1 else content)
