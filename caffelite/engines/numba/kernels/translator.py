"""From a kernel's Python to one function in LLVM's language, in a single walk over its syntax.

The types, intrinsics and rules of arithmetic are Numba's, but its own pipeline is several times slower. Here every
call is inlined, and a branch that constants rule out is never looked at. Syntax with no method below is refused.
"""

import ast
import builtins
import contextlib
import functools
import inspect
import operator
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types

from .operations import Range, binary, call_built_in, item, place_of, select, unary
from .values import Mismatch, Typed, common, get_value_type, kind_of, like, lowered, raised

_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.Invert: operator.invert,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_UNSET, _LOST = object(), object()  # a variable is lost where its types clash, and after the loop that first sets it
_RESULT, _COUNTER = "<result>", "<counter>"

Names = dict[str, Any]


class _Path(NamedTuple):
    """One way of getting to a place in the code: a block that is still open, and the variables at its end."""

    block: Any
    names: Names


@dataclass
class _Doubtful:
    """A variable that may have been set only in an earlier turn. If it is read, these loops must carry it."""

    loops: frozenset[Any]
    value: Any = _UNSET


@dataclass
class _Frame:
    function: Any
    sites: tuple[object, ...]  # the calls, and the turns of unrolled loops, that led here
    returns: list[_Path] = field(default_factory=list)
    breaks: list[_Path] = field(default_factory=list)
    continues: list[_Path] = field(default_factory=list)


@functools.cache
def _syntax(function: Any) -> Any:
    tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    return ast.increment_lineno(tree, function.__code__.co_firstlineno - 1).body[0]


@functools.cache
def _assigned(loop: ast.AST) -> list[str]:
    return sorted({each.id for each in ast.walk(loop) if isinstance(each, ast.Name) and type(each.ctx) is ast.Store})


class Translator:
    """A loop may widen a variable's type. Then `widened` grows, and the kernel must be translated again with it."""

    def __init__(self, builder: Any, widened: dict[Any, Any]) -> None:
        self._builder, self._widened = builder, widened
        self._frame = _Frame(None, ())
        self._names: Names = {}
        self._reached = True

    def inline(self, function: Any, given: Sequence[Any], named: Names, site: Any = None) -> Any:
        bound = inspect.signature(function).bind(*given, **named)
        bound.apply_defaults()
        outer = self._frame, self._names
        self._frame, self._names = _Frame(function, (*self._frame.sites, site)), dict(bound.arguments)
        self._run([*_syntax(function).body, ast.Return(None)])
        self._join(self._frame.returns)
        result = self._names[_RESULT]
        self._frame, self._names = outer
        return result

    def _run(self, statements: Sequence[Any]) -> None:
        for statement in statements:
            try:
                if self._reached:
                    self._visit(statement)
            except Exception as error:
                error.add_note(f"{self._frame.function.__code__.co_filename}, line {getattr(statement, 'lineno', 0)}")
                raise

    def _visit(self, node: Any) -> Any:
        if not (method := getattr(self, f"_{type(node).__name__.lower()}", None)):
            raise SyntaxError(f"a kernel cannot hold {ast.unparse(node)!r}")
        return method(node)

    def _leave(self) -> list[_Path]:
        reached, self._reached = self._reached, False
        return [_Path(self._builder.block, self._names)] * reached

    def _join(self, paths: Sequence[_Path]) -> None:
        """Go on from where these meet."""
        self._reached, builder = bool(paths), self._builder
        if len(paths) < 2:
            for block, self._names in paths:
                builder.position_at_end(block)
            return
        meeting, self._names = builder.append_basic_block(), {}
        for path in paths:
            builder.position_at_end(path.block)
            builder.branch(meeting)
        builder.position_at_end(meeting)
        for name in dict.fromkeys(name for path in paths for name in path.names):
            self._names[name] = _LOST
            with contextlib.suppress(*[Mismatch] * (name != _RESULT)):
                self._names[name] = self._merged(paths, [path.names.get(name, _UNSET) for path in paths])

    def _merged(self, paths: Sequence[_Path], each: Sequence[Any]) -> Any:
        if all(value is each[0] for value in each):
            return each[0]
        if doubts := [value.loops for value in each if isinstance(value, _Doubtful)]:
            plain = [value.value if isinstance(value, _Doubtful) else value for value in each]
            return _Doubtful(frozenset().union(*doubts), self._merged(paths, plain))
        known = [value for value in each if value is not _UNSET]
        kind = functools.reduce(common, map(kind_of, known))
        if isinstance(known[0], tuple):
            members = zip(*([_UNSET] * len(kind) if value is _UNSET else value for value in each))
            return like(known[0], [self._merged(paths, member) for member in members])
        phi = self._builder.phi(get_value_type(kind))
        for path, value in zip(paths, each):
            self._arrive(phi, path.block, value, kind)
        return Typed(kind, phi)

    def _arrive(self, phi: Any, block: Any, value: Any, kind: Any) -> None:
        with self._builder.goto_block(block):
            phi.add_incoming(phi.type(ir.Undefined) if value is _UNSET else lowered(self._builder, value, kind), block)

    def _either(self, condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        if not isinstance(condition, Typed):
            return then() if condition else otherwise()
        builder, before, paths = self._builder, self._names, []
        blocks = builder.append_basic_block(), builder.append_basic_block()
        builder.cbranch(lowered(builder, condition, types.boolean), *blocks)
        for block, branch in zip(blocks, (then, otherwise)):
            self._join([_Path(block, dict(before))])
            result = branch()
            self._names = self._names | {_RESULT: result} if self._reached else self._names
            paths += self._leave()
        self._join(paths)
        return self._names.pop(_RESULT) if paths else None

    def _loop(self, node: Any, goes_on: Callable[[], Any], turn: Callable[[], None]) -> None:
        builder, frame = self._builder, self._frame
        entry, head, phis = builder.block, builder.append_basic_block(), {}
        builder.branch(head)
        builder.position_at_end(head)
        for name in (*_assigned(node), f"{_COUNTER}{id(node)}"):
            key, value = (frame.sites, node, name), self._names.get(name, _Doubtful(frozenset()))
            if isinstance(value, _Doubtful) and value.value is _UNSET and key not in self._widened:
                self._names[name] = _Doubtful(value.loops | {key})
                continue
            self._names[name], value = _LOST, self._certain(value)
            with contextlib.suppress(Mismatch):  # then the loop must set it before it reads it
                if (kind := self._widened[key] if key in self._widened else kind_of(value)) is not None:
                    phi = builder.phi(get_value_type(kind))
                    self._arrive(phi, entry, _UNSET if value is _LOST else value, kind)
                    phis[name] = phi, kind
        self._names |= {name: raised(builder, *phi) for name, phi in phis.items()}
        outer, frame.breaks, frame.continues = (frame.breaks, frame.continues), [], []
        self._either(goes_on(), turn, lambda: self._break(node))
        for block, names in frame.continues + self._leave():
            builder.position_at_end(block)
            builder.branch(head)
            for name, (phi, kind) in phis.items():
                value, wider = self._certain(names[name]), None
                with contextlib.suppress(Mismatch):
                    wider = common(kind, kind_of(value))
                if wider != kind:
                    self._widened[frame.sites, node, name], value = wider, _UNSET
                self._arrive(phi, block, value, kind)
        self._join(frame.breaks)
        self._names = self._names | dict.fromkeys(set(_assigned(node)) - set(phis), _LOST)
        frame.breaks, frame.continues = outer

    def _certain(self, value: Any) -> Any:
        if not isinstance(value, _Doubtful):
            return value
        for key in value.loops if value.value is not _UNSET else ():
            self._widened.setdefault(key, kind_of(value.value))
        return value.value

    def _while(self, node: ast.While) -> None:
        assert not node.orelse
        self._loop(node, lambda: self._visit(node.test), lambda: self._run(node.body))

    def _for(self, node: ast.For) -> None:
        assert not node.orelse
        items, builder, frame, counter = self._visit(node.iter), self._builder, self._frame, f"{_COUNTER}{id(node)}"
        if not isinstance(items, Range):  # a tuple, which is unrolled
            outer, frame.breaks = (frame.breaks, frame.continues), []
            for at, member in enumerate(items):
                if not self._reached:
                    break
                frame.continues, sites, frame.sites = [], frame.sites, (*frame.sites, at)
                self._store(node.target, member)
                self._run(node.body)
                self._join(frame.continues + self._leave())
                frame.sites = sites
            self._join(frame.breaks + self._leave())
            frame.breaks, frame.continues = outer
            return

        def goes_on() -> Any:
            sides = (binary(builder, each, self._names[counter], items.stop) for each in (operator.lt, operator.gt))
            return select(builder, binary(builder, operator.gt, items.step, 0), *sides)

        def turn() -> None:
            self._store(node.target, self._names[counter])
            self._names[counter] = binary(builder, operator.add, self._names[counter], items.step)
            self._run(node.body)

        self._names[counter] = Typed(types.int64, lowered(builder, items.start, types.int64))
        self._loop(node, goes_on, turn)
        self._names.pop(counter, None)

    def _break(self, _: ast.AST) -> None:
        self._frame.breaks += self._leave()

    def _continue(self, _: ast.Continue) -> None:
        self._frame.continues += self._leave()

    def _return(self, node: ast.Return) -> None:
        self._names = {_RESULT: node.value and self._visit(node.value)}
        self._frame.returns += self._leave()

    def _if(self, node: ast.If) -> None:
        self._either(self._visit(node.test), lambda: self._run(node.body), lambda: self._run(node.orelse))

    def _expr(self, node: ast.Expr) -> None:
        self._visit(node.value)

    def _assign(self, node: ast.Assign) -> None:
        value = self._visit(node.value)
        for target in node.targets:
            self._store(target, value)

    def _annassign(self, node: ast.AnnAssign) -> None:
        self._store(node.target, self._visit(node.value))

    def _augassign(self, node: ast.AugAssign) -> None:
        self._store(node.target, self._binop(ast.BinOp(node.target, node.op, node.value)))

    def _store(self, target: Any, value: Any) -> None:
        if isinstance(target, ast.Name):
            self._names[target.id] = value
        elif isinstance(target, ast.Tuple):
            for pair in zip(target.elts, value, strict=True):
                self._store(*pair)
        else:
            array, at = self._visit(target.value), self._visit(target.slice)
            self._builder.store(lowered(self._builder, value, array.kind.dtype), place_of(self._builder, array, at))

    def _constant(self, node: ast.Constant) -> Any:
        return node.value

    def _name(self, node: ast.Name) -> Any:
        function = self._frame.function
        if (value := self._certain(self._names.get(node.id, _UNSET))) is not _UNSET and value is not _LOST:
            return value
        if node.id in function.__code__.co_varnames:
            raise NameError(f"{node.id} may not be set here, or not always to one type")
        if node.id in function.__code__.co_freevars:
            return function.__closure__[function.__code__.co_freevars.index(node.id)].cell_contents
        return function.__globals__[node.id] if node.id in function.__globals__ else getattr(builtins, node.id)

    def _attribute(self, node: ast.Attribute) -> Any:
        return getattr(self._visit(node.value), node.attr)

    def _subscript(self, node: ast.Subscript) -> Any:
        return item(self._builder, self._visit(node.value), self._visit(node.slice))

    def _slice(self, node: ast.Slice) -> slice:
        return slice(*(bound and self._visit(bound) for bound in (node.lower, node.upper, node.step)))

    def _tuple(self, node: ast.Tuple) -> tuple[Any, ...]:
        parts = (self._visit(each.value) if type(each) is ast.Starred else [self._visit(each)] for each in node.elts)
        return tuple(member for part in parts for member in part)

    def _binop(self, node: ast.BinOp) -> Any:
        return binary(self._builder, _OPERATORS[type(node.op)], self._visit(node.left), self._visit(node.right))

    def _unaryop(self, node: ast.UnaryOp) -> Any:
        return unary(self._builder, _OPERATORS[type(node.op)], self._visit(node.operand))

    def _ifexp(self, node: ast.IfExp) -> Any:
        return self._either(self._visit(node.test), lambda: self._visit(node.body), lambda: self._visit(node.orelse))

    def _boolop(self, node: ast.BoolOp, at: int = 0) -> Any:
        value = self._visit(node.values[at])
        if at + 1 == len(node.values):
            return value
        branches = (lambda: self._boolop(node, at + 1)), lambda: value
        return self._either(value, *branches[:: 1 if isinstance(node.op, ast.And) else -1])

    def _compare(self, node: ast.Compare, at: int = 0, left: Any = None) -> Any:
        left, right = left if at else self._visit(node.left), self._visit(node.comparators[at])
        holds = binary(self._builder, _OPERATORS[type(node.ops[at])], left, right)
        if at + 1 == len(node.ops):
            return holds
        return self._either(holds, lambda: self._compare(node, at + 1, right), lambda: False)

    def _call(self, node: ast.Call) -> Any:
        function, given = self._visit(node.func), self._tuple(ast.Tuple(node.args))
        named = {str(each.arg): self._visit(each.value) for each in node.keywords}
        if inspect.isfunction(function):
            return self.inline(function, given, named, node)
        if isinstance(function, type) and issubclass(function, tuple):
            return function(*given, **named)
        return call_built_in(self._builder, function, *given, **named)
