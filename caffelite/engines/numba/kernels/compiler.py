"""From a kernel to machine code that needs neither Numba nor Python."""

import contextlib
import functools
import importlib
import re
from collections.abc import Iterator
from typing import Any

import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba import types
from numba.core.codegen import JITCPUCodegen
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.extending import intrinsic

SETTLE = "settle"  # an identity function, which on x86 becomes a barrier
_OPTIONS = {"error_model": "numpy", "_nrt": False}
# Numba's wrapper calls this first if a function has raised. No kernel does, so that whole path can go.
_NOTHING_RAISES = "define void @numba_gil_ensure(i8* %state) { unreachable }"
inlined = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)


def _type_of(value: Any) -> Any:
    if isinstance(value, tuple):
        return types.BaseTuple.from_types([_type_of(field) for field in value], type(value))
    if isinstance(value, int | float):
        return types.boolean if isinstance(value, bool) else types.int64 if isinstance(value, int) else types.float64
    return types.CPointer(types.float32 if value is None else numba.from_dtype(value.dtype))


def _unpacked(context: Any, builder: Any, value: Any, words: Iterator[Any], fixed: bool = False) -> Any:
    """The inverse of `calls._flatten`: a word for each field."""
    kind = _type_of(value)
    if isinstance(value, tuple):
        constants, fields = getattr(value, "fixed", ()), value._asdict().items()  # type: ignore[attr-defined]
        members = [_unpacked(context, builder, field, words, fixed or name in constants) for name, field in fields]
        return context.make_tuple(builder, kind, members)
    word, wanted = next(words), context.get_value_type(kind)
    if fixed:
        return context.get_constant(kind, value)
    if kind == types.boolean:
        return builder.trunc(word, wanted)
    return builder.inttoptr(word, wanted) if isinstance(kind, types.CPointer) else builder.bitcast(word, wanted)


@functools.cache
def _hasty_codegen() -> Any:
    return JITCPUCodegen("caffelite")


@contextlib.contextmanager
def _unoptimised() -> Iterator[None]:
    """Numba would optimise each function again in each of its callers, and polish machine code that is never run.

    Its lock keeps other threads from compiling meanwhile, so the user's own functions are not affected.
    """
    with global_compiler_lock:
        numba.config.reload_config()
        context = cpu_target.target_context
        before = numba.config.OPT, context.codegen()
        try:
            numba.config.OPT = type(numba.config.OPT)(0)
            context._internal_codegen = _hasty_codegen()  # noqa: SLF001
            yield
        finally:
            numba.config.OPT, context._internal_codegen = before  # noqa: SLF001


def _with_barriers(text: str, machine: Any) -> str:
    """Empty assembly that names a register. It goes in only now, since Numba may aim at a lesser processor."""
    features = machine.features.split(",")
    register = "v" if "+avx512f" in features else "x" if "+avx" in features and machine.lanes <= 8 else ""
    barrier = rf'\1asm sideeffect "", "={register},0,~{{memory}}"('
    return re.sub(rf"(call [^@\n]*)@{SETTLE}\(", barrier, text) if register else text


def compile_kernel(arguments: Any, entry: str, machine: Any) -> bytes:
    """An object file whose one function takes the address of such arguments' words, and a unit."""
    module_name, name = arguments.kernel.split(".")
    kernel = getattr(importlib.import_module(f"{__package__}.{module_name}"), name)

    @intrinsic
    def unpack(_: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            def words() -> Iterator[Any]:
                pointer = builder.inttoptr(values[0], values[0].type.as_pointer())
                while True:
                    yield builder.load(pointer)
                    pointer = builder.gep(pointer, [ir.IntType(32)(1)])

            return _unpacked(context, builder, arguments, words())

        return _type_of(arguments)(address), generate

    with _unoptimised():
        compiled = numba.cfunc("void(int64, int64)", **_OPTIONS)(lambda address, unit: kernel(unpack(address), unit))
    module = llvm.parse_assembly(_with_barriers(compiled.inspect_llvm(), machine))
    module.link_in(llvm.parse_assembly(_NOTHING_RAISES))
    for symbol in *module.functions, *module.global_variables:
        if symbol.name == compiled.native_name:
            symbol.name = entry
        elif not symbol.is_declaration:
            symbol.linkage = "internal"
    for function in module.functions:
        if function.name.startswith("_Z") and not function.is_declaration:
            function.add_function_attribute("alwaysinline")
    # Tuned for no processor in particular, LLVM unrolls only loops of a constant length.
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = False
    passes = llvm.create_pass_builder(llvm.Target.from_triple(machine.triple).create_target_machine(), options)
    passes.getModulePassManager().run(module, passes)
    needed = [each.name for each in module.functions if each.is_declaration and not each.name.startswith("llvm.")]
    assert not needed, f"{arguments.kernel} calls {needed}, which a process without Numba lacks"
    return machine.target().emit_object(module)
