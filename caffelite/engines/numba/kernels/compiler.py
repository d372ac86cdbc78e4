"""From a kernel to machine code that needs neither Numba nor Python."""

import importlib
import itertools
import re
from collections.abc import Iterator
from typing import Any

import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba import types

from .translator import Translator
from .values import Typed, get_value_type, kind_of, like

SETTLE = "settle"  # an identity function, which on x86 becomes a barrier
_WORD = ir.IntType(64)


def inlined(function: Any) -> Any:
    """Marks a function that is compiled, and never run by Python."""
    return function


def _unpacked(builder: Any, value: Any, words: Iterator[Any], fixed: bool = False) -> Any:
    """The inverse of `calls._flatten`: a word for each field."""
    if isinstance(value, tuple):
        constants, fields = getattr(value, "fixed", ()), value._asdict().items()  # type: ignore[attr-defined]
        return like(value, [_unpacked(builder, field, words, fixed or name in constants) for name, field in fields])
    word = next(words)
    if fixed:
        return value
    if isinstance(value, int | float):
        convert = builder.trunc if isinstance(value, bool) else builder.bitcast
        return Typed(kind_of(value), convert(word, get_value_type(kind_of(value))))
    kind = types.CPointer(types.float32 if value is None else numba.from_dtype(value.dtype))
    return Typed(kind, builder.inttoptr(word, get_value_type(kind)))


class _Scope(ir._utils.NameScope):  # type: ignore[misc]  # noqa: SLF001
    """An intrinsic that defines a function may be used twice."""

    def register(self, name: str, deduplicate: bool = False) -> Any:
        return super().register(name, deduplicate=True)


def _translated(kernel: Any, arguments: Any, entry: str, machine: Any, widened: dict[Any, Any]) -> str:
    module, memory = ir.Module(), types.CPointer(types.float32)
    module.scope = _Scope()
    module.triple, module.data_layout = machine.triple, str(machine.target().target_data)
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [_WORD.as_pointer(), _WORD, _WORD]), entry)
    function.attributes.add("nounwind")
    (address, unit, own), builder = function.args, ir.IRBuilder(function.append_basic_block())
    words = (builder.load(builder.gep(address, [_WORD(at)])) for at in itertools.count())
    given = _unpacked(builder, arguments, words), Typed(types.int64, unit)
    own = Typed(memory, builder.inttoptr(own, get_value_type(memory)))
    builder.branch(body := function.append_basic_block())
    builder.position_at_end(body)
    before = dict(widened)
    Translator(builder, widened).inline(kernel, (*given, own)[: kernel.__code__.co_argcount], {})
    builder.ret_void()
    return str(module) if widened == before else _translated(kernel, arguments, entry, machine, widened)


def _with_barriers(text: str, machine: Any) -> str:
    """Empty assembly that names a register."""
    features = machine.features.split(",")
    register = "v" if "+avx512f" in features else "x" if "+avx" in features and machine.lanes <= 8 else ""
    barrier = rf'\1asm sideeffect "", "={register},0,~{{memory}}"('
    return re.sub(rf'(call [^@\n]*)@"{SETTLE}"\(', barrier, text) if register else text


def compile_kernel(arguments: Any, entry: str, machine: Any) -> bytes:
    """An object file whose one function takes the address of such arguments' words, a unit and the thread's memory."""
    module_name, name = arguments.kernel.split(".")
    kernel = getattr(importlib.import_module(f"{__package__}.{module_name}"), name)
    module = llvm.parse_assembly(_with_barriers(_translated(kernel, arguments, entry, machine, {}), machine))
    module.verify()
    for function in module.functions:
        if function.name != entry and not function.is_declaration:
            function.linkage = "internal"
    # Tuned for no processor in particular, LLVM unrolls only loops of a constant length.
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = False
    passes = llvm.create_pass_builder(llvm.Target.from_triple(machine.triple).create_target_machine(), options)
    passes.getModulePassManager().run(module, passes)
    return machine.target().emit_object(module)
