"""How threads share out a call's units. Each starts on a range of its own, and then helps with the others'."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .arguments import CURSORS, DISMISSED, WORDS_APART, Board
from .compiler import inlined

_CALL, _SERIAL, _INSIDE, _LED = 0, 1, 16, 32  # places on the board
_X86_FLUSH, _ARM_FLUSH = 1 << 15 | 1 << 6, 1 << 24  # flush-to-zero and denormals-are-zero; FZ


def _atomic(operation: str) -> Any:
    """A function of (words, place, value) that returns the word's old value."""

    @intrinsic
    def change(_: Any, words: Any, place: Any, value: Any) -> Any:
        def generate(_: Any, builder: Any, __: Any, values: Any) -> Any:
            return builder.atomic_rmw(operation, builder.gep(values[0], [values[1]]), values[2], "seq_cst")

        return types.int64(words, types.int64, types.int64), generate

    return change


_add, _swap = _atomic("add"), _atomic("xchg")


@intrinsic
def _read(_: Any, words: Any, place: Any) -> Any:
    def generate(_: Any, builder: Any, __: Any, values: Any) -> Any:
        return builder.load_atomic(builder.gep(values[0], [values[1]]), "seq_cst", 8)

    return types.int64(words, types.int64), generate


@intrinsic
def _words_at(_: Any, address: Any) -> Any:
    def generate(_: Any, builder: Any, __: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], values[0].type.as_pointer())

    return types.CPointer(types.int64)(types.int64), generate


@intrinsic
def _invoke(_: Any, address: Any, arguments: Any) -> Any:
    """Call a C function with a tuple of integers."""

    def generate(_: Any, builder: Any, __: Any, values: Any) -> None:
        given = [builder.extract_value(values[1], at) for at in range(len(arguments))]
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in given])
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), given)

    return types.none(types.int64, arguments), generate


def _control_word(builder: Any, change: Any) -> Any:
    """Replace the thread's floating-point control word by `change(word, flush bits)`, and return the old one."""

    def call(name: str, result: Any, *given: Any) -> Any:
        kind = ir.FunctionType(result, [value.type for value in given])
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}"), given)

    word, architecture = ir.IntType(64), builder.module.triple.partition("-")[0]
    if architecture in ("aarch64", "arm64"):
        old = call("aarch64.get.fpcr", word)
        call("aarch64.set.fpcr", ir.VoidType(), change(old, _ARM_FLUSH))
        return old
    if architecture != "x86_64":
        return word(0)
    place = cgutils.alloca_once(builder, ir.IntType(32))
    call("x86.sse.stmxcsr", ir.VoidType(), builder.bitcast(place, cgutils.voidptr_t))
    old = builder.zext(builder.load(place), word)
    builder.store(builder.trunc(change(old, _X86_FLUSH), ir.IntType(32)), place)
    call("x86.sse.ldmxcsr", ir.VoidType(), builder.bitcast(place, cgutils.voidptr_t))
    return old


@intrinsic
def _flush_subnormals(_: Any) -> Any:
    def generate(_: Any, builder: Any, __: Any, ___: Any) -> Any:
        return _control_word(builder, lambda old, flags: builder.or_(old, old.type(flags)))

    return types.int64(), generate


@intrinsic
def _restore(_: Any, control_word: Any) -> Any:
    def generate(_: Any, builder: Any, __: Any, values: Any) -> None:
        _control_word(builder, lambda *_: values[0])

    return types.none(types.int64), generate


@inlined
def _work(board: Board, call: int, seat: int) -> None:
    kernel, units = _words_at(call)[0], _words_at(call)[1]
    for turn in range(board.seats):
        owner = (seat + turn) % board.seats
        cursor, end = CURSORS + WORDS_APART * owner, units * (owner + 1) // board.seats
        while _read(board.words, cursor) < end:
            unit = _add(board.words, cursor, 1)
            if unit < end:
                _invoke(kernel, (call + 16, unit))


@inlined
def take_part(board: Board, call: int) -> None:
    """Subnormal numbers count as 0 meanwhile: trained nets are full of them, and Intel's cores crawl through those."""
    callers_own = _flush_subnormals()
    _lead_or_help(board, call)
    _restore(callers_own)


@inlined
def _lead_or_help(board: Board, call: int) -> None:
    """Lead the call at this address or, if it is the negative of a seat, help until none has come for a while."""
    words = board.words
    if call < 0:
        seen, waited = -1, 0
        while waited < board.patience and not _read(words, DISMISSED):
            waited += 1
            serial = _read(words, _SERIAL)
            if serial == seen:
                _invoke(board.give_way, ())
                continue
            _add(words, _INSIDE, 1)  # first, so that the call stays valid
            posted = _read(words, _CALL)
            if posted:
                _work(board, posted, -call)
            _add(words, _INSIDE, -1)
            seen, waited = serial, 0
        return
    kernel, units = _words_at(call)[0], _words_at(call)[1]
    if units == 1 or board.seats == 1 or _swap(words, _LED, 1):
        for unit in range(units):
            _invoke(kernel, (call + 16, unit))
        return
    for seat in range(board.seats):
        words[CURSORS + WORDS_APART * seat] = units * seat // board.seats
    _swap(words, _CALL, call)
    _add(words, _SERIAL, 1)
    _work(board, call, np.int64(0))
    _swap(words, _CALL, 0)
    while _read(words, _INSIDE):
        _invoke(board.give_way, ())
    _swap(words, _LED, 0)
