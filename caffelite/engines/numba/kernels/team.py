"""How threads walk a table of calls, and share out each call's units.

A call is cut into tickets, of which each seat owns a range: so a thread gets the same part of the picture in every
layer. It takes them from the front, through a cursor on its own cache line, and then the others' from the back.
Whoever finishes a call's last ticket posts the next call, so nobody ever waits for a thread that holds no ticket.
"""

import functools
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .arguments import BEDS, SEATS, SLEEPERS, WORDS_APART, Board
from .compiler import inlined
from .vectors import instruction

_POSTED, _CALL, _DISMISSED = 0, 2, 3  # places on the line that waiting threads watch
_LEFT, _NEXT, _LED = 16, 17, 32
_ASLEEP, _DONE = BEDS + 1, SEATS + WORDS_APART // 2  # of the first seat
_COUNTED_TOGETHER = 4
# What is posted is a serial number and a count of tickets. A cursor is a serial number and how many have gone from the
# back and from the front, a byte each. One with an older number is untouched, so no cursor is ever reset.
_SERIAL, _COUNTS, _BYTE = 16, 0xFFFF, 0xFF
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
def _publish(_: Any, words: Any, place: Any, value: Any) -> Any:
    def generate(_: Any, builder: Any, __: Any, values: Any) -> None:
        builder.store_atomic(values[2], builder.gep(values[0], [values[1]]), "release", 8)

    return types.none(words, types.int64, types.int64), generate


@intrinsic
def _replace(_: Any, words: Any, place: Any, old: Any, new: Any) -> Any:
    """False if the word no longer holds `old`."""

    def generate(_: Any, builder: Any, __: Any, values: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(builder.gep(values[0], [values[1]]), *values[2:], "seq_cst"), 1)

    return types.boolean(words, types.int64, types.int64, types.int64), generate


@intrinsic
def words_at(_: Any, address: Any) -> Any:
    def generate(_: Any, builder: Any, __: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], values[0].type.as_pointer())

    return types.CPointer(types.int64)(types.int64), generate


@intrinsic
def _invoke(_: Any, address: Any, arguments: Any) -> Any:
    """Call a C function with a tuple of integers and pointers."""

    def generate(_: Any, builder: Any, __: Any, values: Any) -> None:
        given = [builder.extract_value(values[1], at) for at in range(len(arguments))]
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in given])
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), given)

    return types.none(types.int64, arguments), generate


@intrinsic
def _pause(_: Any) -> Any:
    def generate(_: Any, builder: Any, *__: Any) -> None:
        if builder.module.triple.startswith("x86_64"):
            instruction(builder, "x86.sse2.pause", ir.VoidType())
        elif builder.module.triple.startswith(("aarch64", "arm64")):  # whose `yield` takes no time
            instruction(builder, "aarch64.isb", ir.VoidType(), ir.IntType(32)(15))

    return types.none(), generate


def _control_word(builder: Any, change: Any) -> Any:
    """Replace the thread's floating-point control word by `change(word, flush bits)`, and return the old one."""
    call = functools.partial(instruction, builder)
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
def run_units(call: int, first: int, end: int, own: Any) -> None:
    for unit in range(first, end):
        _invoke(words_at(call)[0], (call + 16, unit, own))


@inlined
def _post_next(board: Board, own: Any) -> None:
    """A call of one unit is run on the spot. After the last call, one with no tickets is posted."""
    words, table, tickets = board.words, board.words[_NEXT], 0
    call = words_at(table)[0]
    while call and not tickets:
        table, units = table + 8, words_at(call)[1]
        if units > 1:
            tickets = min(units, _BYTE * board.seats, _COUNTS)
        else:
            run_units(call, 0, units, own)
            call = words_at(table)[0]
    words[_NEXT], words[_LEFT], words[_CALL] = table, tickets, call
    _publish(words, _POSTED, (words[_POSTED] | _COUNTS) + 1 + tickets)


@inlined
def _first_ticket(board: Board, tickets: int, seat: int) -> int:
    return -(-tickets * min(seat, board.seats) // board.seats)


@inlined
def _were_last(board: Board, tickets: int, owner: int, done: int) -> bool:
    """Count finished tickets. A few seats count together first, since additions to one cache line take turns."""
    seat = owner - owner % _COUNTED_TOGETHER
    place = _DONE + WORDS_APART * seat
    share = _first_ticket(board, tickets, seat + _COUNTED_TOGETHER) - _first_ticket(board, tickets, seat)
    if _add(board.words, place, done) + done < share:
        return False
    board.words[place] = 0
    return bool(_add(board.words, _LEFT, -share) == share)


@inlined
def _take(board: Board, posted: int, owner: int, steals: bool, own: Any) -> int:
    """Run what is left of one seat's tickets, and count them. A call may be read only while holding one."""
    words, tickets, taken, cursor = board.words, posted & _COUNTS, 0, SEATS + WORDS_APART * owner
    first, end = _first_ticket(board, tickets, owner), _first_ticket(board, tickets, owner + 1)
    while True:
        found = _read(words, cursor)
        now = max(found, posted - tickets)
        front, back = first + (now & _BYTE), end - 1 - (now >> 8 & _BYTE)
        if front > back or now >> _SERIAL > posted >> _SERIAL:
            return taken
        if _replace(words, cursor, found, now + (_BYTE + 1 if steals else 1)):
            call, ticket = words[_CALL], back if steals else front
            units = words_at(call)[1]
            run_units(call, units * ticket // tickets, units * (ticket + 1) // tickets, own)
            taken += 1


@inlined
def _wake(board: Board, most: int) -> None:
    bed = 0
    while most and bed < WORDS_APART * board.seats:
        if _read(board.words, _ASLEEP + bed) and _swap(board.words, _ASLEEP + bed, 0):
            _add(board.words, SLEEPERS, -1)
            _invoke(board.release, (board.words[BEDS + bed],))
            most -= 1
        bed += WORDS_APART


@inlined
def _serve(board: Board, seat: int, own: Any) -> None:
    """Seat 0 leaves at the end of its table, and the others when they are dismissed."""
    words, seen, waited = board.words, -1, 0
    while True:
        posted = _read(words, _POSTED)
        tickets = posted & _COUNTS
        if _read(words, _DISMISSED) if seat else not tickets:
            return
        if posted != seen:
            seen, waited, sleepers = posted, 0, _read(words, SLEEPERS)
            if sleepers and board.seats - sleepers < tickets:
                _wake(board, 2)  # and each of those wakes two more
        turn, end = (1, board.seats if waited == board.grace else 0) if waited else (0, 1)
        while tickets and turn < end and _read(words, _POSTED) == posted:
            owner = (seat + turn) % board.seats
            taken = _take(board, posted, owner, turn > 0, own)
            if taken and _were_last(board, tickets, owner, taken):
                _post_next(board, own)
            turn += 1
        waited += 1
        if seat and waited > board.patience:
            _add(words, SLEEPERS, 1)
            _swap(words, _ASLEEP + WORDS_APART * seat, 1)
            if not _read(words, _DISMISSED):
                _invoke(board.acquire, (words[BEDS + WORDS_APART * seat], 1))
            seen = -1
        elif waited > board.spins and not waited & 15:
            _invoke(board.give_way, ())
        elif _read(words, _POSTED) == posted:
            _pause()


@inlined
def take_part(board: Board, table: int, own: Any) -> None:
    """Lead the calls in a table that ends in 0. Or help, given the negative of a seat. Or dismiss all, given 0.

    Subnormal numbers count as 0 meanwhile: trained nets are full of them, and Intel's cores crawl through those.
    """
    words, callers_own, serves = board.words, _flush_subnormals(), table < 0
    if not table:
        _swap(words, _DISMISSED, 1)
        _wake(board, board.seats)
    while table > 0 and not serves and words_at(table)[0]:
        call = words_at(table)[0]
        units = words_at(call)[1]
        serves = units > 1 and board.seats > 1 and not _swap(words, _LED, 1)
        if serves:
            words[_NEXT] = table
            _post_next(board, own)
        else:
            run_units(call, 0, units, own)
            table += 8
    if serves:
        _serve(board, max(-table, 0), own)
        if table > 0:
            _publish(words, _LED, 0)
    _restore(callers_own)
