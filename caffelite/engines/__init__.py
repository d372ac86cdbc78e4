"""The engines, and the kernels that each has for each op. A built-in engine's folder is imported on first use."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TypeVar

from ..devices import libraries
from ..devices.interrupts import uninterrupted
from ..errors import EngineError, did_you_mean
from ..ops import Op
from ..process.plugins import load_plugins
from .kernel import Kernel, Setting, TunedKernel, Unsupported, check_matrix_units

KernelClass = TypeVar("KernelClass", bound=type[Kernel])


@dataclass(eq=False)
class Engine:
    name: str
    gpu: bool
    by_default: bool = True  # otherwise it runs only where it is named
    plain: bool = False  # where it has no kernel, it runs the layer's own maths
    joins_in_place: bool = False  # its Concat and Slice let their parts lie inside the whole
    lends_epilogues: bool = False  # a kernel of another engine may run the layers fused after its convolutions
    built_in: bool = False
    module: str = ""  # registers its kernels, and is still to be imported
    why_absent: Callable[[], str] = str
    check: Callable[[Setting], None] | None = None  # raises Unsupported for settings that none of its kernels take
    kernels: dict[type[Op], list[type[Kernel]]] = field(default_factory=dict)

    def kernels_for(self, op: type) -> list[type[Kernel]]:
        """Users' before our own, and of those the latest first."""
        if self.module:
            with uninterrupted():
                importlib.import_module(self.module)
                self.module = ""
        return sorted(self.kernels.get(op, []), key=lambda each: issubclass(each, TunedKernel))


class Registry:
    """In DEFAULT's order of preference."""

    engines: dict[str, Engine] = {}  # noqa: RUF012
    revision = 0  # a bound pass is stale once this has changed


def register_engine(name: str, gpu: bool = False, before: str | None = None) -> None:
    """Add an engine, whose kernels get NumPy arrays or, with `gpu`, CuPy's.

    It runs the layers that name it in `set_engine`. With `before`, DEFAULT also tries it, just ahead of that engine.
    Registering a name again starts it afresh.
    """
    if not (isinstance(name, str) and name.isidentifier()):
        raise EngineError(f"an engine's name is one word, not {name!r}")
    if name == "DEFAULT" or (name in Registry.engines and Registry.engines[name].built_in):
        raise EngineError(f"the name {name!r} is taken; to give a built-in engine a kernel, use register_kernel")
    others = [engine for engine in Registry.engines.values() if engine.name != name]
    at = len(others) if before is None else others.index(_named(before, others))
    _set_engines([*others[:at], Engine(name, bool(gpu), by_default=before is not None), *others[at:]])


def register_kernel(engine: str, op: type[Op]) -> Callable[[KernelClass], KernelClass]:
    """A class decorator. The engine tries this kernel for the op before any that it had."""
    if not (isinstance(op, type) and issubclass(op, Op)):
        raise TypeError(f"register_kernel takes an engine's name and a subclass of Op, not {op!r}")
    owner = _named(engine, list(Registry.engines.values()))

    def register(kernel: KernelClass) -> KernelClass:
        if not (isinstance(kernel, type) and issubclass(kernel, Kernel)):
            raise TypeError(f"{kernel!r} is not a subclass of caffelite.extend.Kernel")
        owner.kernels.setdefault(op, []).insert(0, kernel)
        Registry.revision += not issubclass(kernel, TunedKernel)  # ours are there before any is asked for
        return kernel

    return register


def _set_engines(engines: list[Engine]) -> None:
    Registry.engines = {engine.name: engine for engine in engines}
    Registry.revision += 1


def _named(name: str, engines: list[Engine], *other_names: str) -> Engine:
    for engine in engines:
        if engine.name == name:
            return engine
    known = [*other_names, *(engine.name for engine in engines)]
    raise EngineError(f"there is no engine {name!r}, only {', '.join(known)}{did_you_mean(str(name), known)}")


def find_engine(name: str, allow_python: bool = True) -> Engine | None:
    """None for DEFAULT. An unknown name is looked for among the installed plugins."""
    if name == "DEFAULT":
        return None
    if allow_python and name not in Registry.engines:
        load_plugins()
    return _named(name, list(Registry.engines.values()), "DEFAULT")


def spelt_engine(word: str, allow_python: bool) -> str:
    """The name that a flag or a variable means, where case does not count."""
    if allow_python and word.upper() not in map(str.upper, ("DEFAULT", *Registry.engines)):
        load_plugins()
    name = next((name for name in Registry.engines if name.upper() == word.upper()), word.upper())
    find_engine(name, allow_python=False)
    return name


def usable_engines(gpu_mode: bool) -> list[Engine]:
    return [engine for engine in Registry.engines.values() if gpu_mode or not engine.gpu]


def offer(engine: Engine, op: Op | None, setting: Setting, tuned_only: bool = False) -> Kernel:
    """The engine's kernel for an op. Raises Unsupported, with the reason, if it has none.

    Fused runs, and layers outside the plan, have rules that only tuned kernels know.
    """
    known = [] if op is None else engine.kernels_for(type(op))
    classes = [each for each in known if issubclass(each, TunedKernel) or not tuned_only]
    if not classes:
        raise Unsupported("it has no kernel for this layer with these settings")
    if reason := engine.why_absent():
        raise Unsupported(reason)
    if engine.check:
        engine.check(setting)
    reasons = []
    for each in classes:
        try:
            kernel = each(op, replace(setting, gpu=engine.gpu))
        except Unsupported as refusal:
            reasons.append(str(refusal))
            continue
        if not (setting.backward and type(kernel).backward is Kernel.backward):
            return kernel
        reasons.append("its kernel for this layer has no backward pass, and this net runs one")
    raise Unsupported(reasons[0])


def _why_no_numba() -> str:
    from .numba import native

    return native.why_absent()


_set_engines(
    [
        Engine("FUSED", gpu=True, built_in=True, module=f"{__name__}.fused"),
        Engine(
            "CUDNN",
            gpu=True,
            built_in=True,
            module=f"{__name__}.cudnn",
            lends_epilogues=True,
            why_absent=lambda: libraries.why_no_cudnn(),
            check=lambda setting: check_matrix_units(setting.element),
        ),
        Engine("CAFFE", gpu=True, built_in=True, module=f"{__name__}.caffe", plain=True, joins_in_place=True),
        Engine(
            "NUMBA", gpu=False, built_in=True, module=f"{__name__}.numba", joins_in_place=True, why_absent=_why_no_numba
        ),
        Engine("NUMPY", gpu=False, built_in=True, plain=True),
    ]
)
ENGINES = tuple(Registry.engines)  # the built-in ones
GPU_ENGINES = tuple(name for name in ENGINES if Registry.engines[name].gpu)
CPU_ENGINES = tuple(name for name in ENGINES if name not in GPU_ENGINES)
