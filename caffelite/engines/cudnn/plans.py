"""The search for execution plans among the engines that cuDNN suggests, and running one."""

import contextlib
from collections.abc import Iterator, Sequence

from ...devices import cuda
from ...devices.formats import Array
from ...devices.launch import Launch
from ...devices.libraries import StatusError, cudnn
from ..kernel import Operands, Unsupported
from .backend import Attribute, Attributes, Descriptor, Kind, Type
from .handle import handle, handle_on_stream

PLANS_TRIED = 8
TENSOR_CORE, _NARROWED_INPUTS, _NARROW_REDUCTION, FFT, NONDETERMINISTIC = range(5)
_RUNTIME_COMPILATION = 0
_HEURISTICS_MODES = 3, 2  # A, then the fallback list
_MOST_CONFIGS = 64
_MOST_NOTES = 32
_ORDINARY_WORKSPACE = 1 << 29
_ROOMY_SHARE = 1 / 20  # of the GPU's memory


class ExecutionPlan:
    def __init__(self, config: Descriptor, graph: Descriptor) -> None:
        self._graph = graph  # the plan may outlive the search
        attributes: Attributes = {
            Attribute.PLAN_HANDLE: (Type.HANDLE, handle()),
            Attribute.PLAN_CONFIG: (Type.DESCRIPTOR, config),
        }
        self._plan = Descriptor(Kind.EXECUTION_PLAN, attributes)
        self.workspace_size: int = self._plan.get(Attribute.PLAN_WORKSPACE_SIZE, Type.INT64, [0])[0]

    def workspace(self, io: Operands) -> Array:
        return io.scratch(self.workspace_size)

    def bind(self, workspace: Array, **arrays: Array) -> Launch:
        """An int among the arrays is the address of a scalar on the host."""
        addresses = [each if isinstance(each, int) else cuda.address(each) for each in arrays.values()]
        pack = Descriptor(
            Kind.VARIANT_PACK,
            {
                Attribute.PACK_IDS: (Type.INT64, *map(ord, arrays)),
                Attribute.PACK_POINTERS: (Type.POINTER, *addresses),
                Attribute.PACK_WORKSPACE: (Type.POINTER, cuda.address(workspace)),
            },
        )

        def launch() -> None:
            cudnn().cudnnBackendExecute(handle_on_stream(), self._plan, pack)

        return launch


class OperationGraph:
    """The plans for some operations, best first, among the engines that keep the precision asked for."""

    def __init__(self, operations: Sequence[Descriptor], refused_notes: set[int], may_compile: bool) -> None:
        attributes: Attributes = {
            Attribute.GRAPH_HANDLE: (Type.HANDLE, handle()),
            Attribute.GRAPH_OPERATIONS: (Type.DESCRIPTOR, *operations),
        }
        self._ordinary: list[ExecutionPlan] = []
        self._roomy: list[ExecutionPlan] = []
        refused = refused_notes | {_NARROWED_INPUTS, _NARROW_REDUCTION}
        self._graph = Descriptor(Kind.OPERATION_GRAPH, attributes)
        self._configs = _configs(self._graph, refused, may_compile, self._ordinary)

    def plan(self, number: int, roomy: bool = False) -> ExecutionPlan:
        """The roomy ones want gigabytes of workspace, and rank above the last ordinary one that is tried."""
        while len(self._ordinary) < (PLANS_TRIED if roomy else number + 1) and (config := next(self._configs, None)):
            with contextlib.suppress(StatusError):  # a suggestion is no promise
                plan = ExecutionPlan(config, self._graph)
                if plan.workspace_size <= _ORDINARY_WORKSPACE:
                    self._ordinary.append(plan)
                elif plan.workspace_size <= _ROOMY_SHARE * cuda.chip().memory:
                    self._roomy.append(plan)
        plans = self._roomy if roomy else self._ordinary
        if number >= len(plans):
            raise Unsupported("cuDNN offers no more engines")
        return plans[number]


def _configs(
    graph: Descriptor, refused_notes: set[int], may_compile: bool, found: Sequence[object]
) -> Iterator[Descriptor]:
    """The fallback list is slow, and an engine that must be compiled takes about a second in every process.

    So those come only while the caller has `found` nothing of use.
    """
    to_compile = []
    for mode in _HEURISTICS_MODES:
        for config in [] if found else _suggested(graph, mode):
            (engine,) = config.get(Attribute.CONFIG_ENGINE, Type.DESCRIPTOR, [Descriptor(Kind.ENGINE)])
            numerical = engine.get(Attribute.ENGINE_NUMERICAL_NOTES, Type.NUMERICAL_NOTE, [0] * _MOST_NOTES)
            behaviour = engine.get(Attribute.ENGINE_BEHAVIOUR_NOTES, Type.BEHAVIOUR_NOTE, [0] * _MOST_NOTES)
            if refused_notes.intersection(numerical):
                continue
            if _RUNTIME_COMPILATION in behaviour:
                to_compile.append(config)
            else:
                yield config
    yield from (config for config in to_compile if may_compile and not found)


def _suggested(graph: Descriptor, mode: int) -> Iterator[Descriptor]:
    attributes: Attributes = {
        Attribute.HEURISTICS_GRAPH: (Type.DESCRIPTOR, graph),
        Attribute.HEURISTICS_MODE: (Type.HEURISTICS_MODE, mode),
    }
    try:
        heuristics = Descriptor(Kind.HEURISTICS, attributes)
        room = [Descriptor(Kind.ENGINE_CONFIG) for _ in range(_MOST_CONFIGS)]
        configs = heuristics.get(Attribute.HEURISTICS_RESULTS, Type.DESCRIPTOR, room)
    except StatusError:
        return
    yield from configs
