"""A translated kernel gives what Python gives when it runs the same function."""

import functools
import sys
from typing import Any, NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from caffelite.engines.numba import native, threads
from caffelite.engines.numba.kernels import compiler


class Pair(NamedTuple):
    a: int
    b: int
    y: Any


def arithmetic(given, _):
    a, b, y = given
    divisor = b or 3
    for at, value in enumerate((a // divisor, a % divisor, a // 8, a % 8, *divmod(a, -7), a / divisor, -a, ~a)):
        y[at] = value
    y[9], y[10], y[11] = min(a, b, 3), max(a * 0.5, b), abs(a - b)
    y[12], y[13], y[14] = (a << 3 | b & 5) ^ b >> 1, -3 < a <= b != 4, (a > 0) + (not b)
    y[15], y[16], y[17] = a and b, int(a * 0.7), (a, b, 2.5)[a % 3]
    y[18] = np.float32(a) / np.float32(3)


def first_multiple(of, start, otherwise=-1):
    for number in range(start, start + 5):
        if number % of == 0:
            return number, 1
    return otherwise, 0.5


def control(given, _):
    a, b, y = given
    total, i = 0, 99
    for i in range(a, b, 3 if a < b else -2):
        if i % 5 == 0:
            continue
        for j in 1, 2, 3:
            if j == i:
                break
            total += 0.25 * j  # an integer until the loop has run
        if total > 9:
            break
    y[0], y[1] = total, i
    y[2], y[3] = first_multiple(7, a)
    y[4], y[5] = first_multiple(start=b, of=9, otherwise=a)
    while True:
        a, b = b, a - 1
        if b < -20:
            break
    y[6] = a


def earlier_turns(given, _):
    for i in range(2):
        for j in range(abs(given.a) + 1):
            if i == j == 0:
                kept = given.b
            given.y[i] += kept
            kept += j


def clashing(given, _):
    x = given.y
    if given.a:
        x = 1
    given.y[0] = x


def after_its_loop(given, _):
    for i in range(given.a):
        x = i
    given.y[0] = x


def unknown_syntax(given, _):
    given.y[0] = [given.a][0]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    @functools.cache
    def arguments_of(function):
        return type("Arguments", (Pair,), {"kernel": f"under_test.{function.__name__}"})

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, f"{compiler.__package__}.under_test", sys.modules[__name__])
        patch.setattr(native, "_stored", lambda _: None)  # the cache does not know this file's source
        patch.setattr(native, "_store", lambda *_: None)
        patch.setattr(native, "files_used", [])
        yield lambda function, *given: threads.launch(arguments_of(function)(*given), 1)()


@pytest.mark.parametrize("function", [arithmetic, control, earlier_turns])
@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.integers(-30, 30), st.integers(-30, 30))
def test_as_in_python(run, function, a, b):
    got, expected = np.zeros((2, 20))
    run(function, a, b, got)
    function(Pair(a, b, expected), 0)
    np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize(
    ("function", "error"), [(clashing, NameError), (after_its_loop, NameError), (unknown_syntax, SyntaxError)]
)
def test_what_it_cannot_translate_is_refused_with_its_line(run, function, error):
    with pytest.raises(error) as caught:
        run(function, 1, 2, np.zeros(1))
    assert f"{__file__}, line " in caught.value.__notes__[0]
