"""A layer in its place in the graph."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from ..blob import Blob, Value, blob_of, value_of
from ..devices.formats import PRECISIONS, Shape
from ..engines import Engine, Registry
from ..errors import CaffeliteError, ModelError, OutOfMemoryError
from ..layer import Phase, create_layer
from ..layers.base import ANY, ArrayLayer, Traits
from ..ops import Op
from ..proto import blocks
from ..proto.checks import check_settings
from ..proto.schema import enum_name, optional
from .rewrite import LayerSpec

AUTOMATIC_TOP = "(automatic)"
_USERS_TRAITS = Traits(placement="host")


@contextmanager
def blame(place: str) -> Iterator[None]:
    """Put a layer's place in front of our own errors, and on a note under anyone else's."""
    try:
        yield
    except CaffeliteError as error:
        if not str(error).startswith(place):
            error.args = (f"{place}: {error}",)
        raise
    except MemoryError as error:
        raise OutOfMemoryError(f"{place}: out of memory. {error}".rstrip(". ")) from error
    except Exception as error:
        error.add_note(f"in {place}")
        raise


class Node:
    def __init__(self, index: int, spec: LayerSpec, phase: int, precision: str, allow_python: bool) -> None:
        element, self.precision = PRECISIONS[precision].wide, precision
        self.index = index
        self.param: Any = spec.param
        self.name: str = spec.param.name
        self.place = spec.place
        self.layer = layer = create_layer(spec.param, allow_python)
        layer.layer_param, layer.type, layer.blobs.element = spec.param, spec.param.type, element
        layer.phase = Phase(optional(spec.param, "phase", phase))
        layer.param_str = layer.param_str_ = spec.param.python_param.param_str
        self.array_layer = layer if isinstance(layer, ArrayLayer) else None
        nested_engine = "DEFAULT"
        if self.array_layer:
            vars(layer).update(fills=spec.fills, on_gpu=False, saved_values=(), carried_values=())
            if field := getattr(layer, "settings_field", ""):
                layer.settings = getattr(spec.param, field)
                if "engine" in layer.settings.DESCRIPTOR.fields_by_name:  # as in `softmax_param { engine: CUDNN }`
                    nested_engine = enum_name(layer.settings, "engine")
                if (field, nested_engine) == ("convolution_param", "CAFFE"):  # written to avoid an old cuDNN's limits
                    nested_engine = "DEFAULT"
        if (own := blocks.read_block(spec.param)) is not None:
            layer.settings = own

        self.bottom_names: list[str] = list(spec.param.bottom)
        self.top_names: list[str] = list(spec.param.top) or [AUTOMATIC_TOP] * self.traits.is_loss
        self.bottom: list[Value] = []
        self.top = [Value(element) for _ in self.top_names]
        self.params: list[Value] = []
        self.replaces: dict[int, Value] = {}  # for each in-place top, the value that had its name before
        self.loss_weights: list[float] = list(spec.param.loss_weight) or [float(self.traits.is_loss)]
        self.loss_weights += [0.0] * (len(self.top) - len(self.loss_weights))

        self.engine = enum_name(spec.param, "engine")
        if self.engine == "DEFAULT":
            self.engine = nested_engine
        self.strict = False  # the engine was chosen by set_engine, not preferred in a file

        self.runs_backward = False
        self.propagate_down: list[bool] = []
        self.learns: list[bool] = []
        self.lane = 0  # on a GPU, layers in different lanes may overlap
        self.noticed = False  # it has been told what its bottom holds in backward
        self.exact = False  # its tops end up as labels, which a narrow type would change

        self._param_shapes: list[Shape] = []
        self.reshaped_for: tuple[Shape, ...] | None = None
        self._weighted_shapes: dict[int, Shape] = {}

    @property
    def traits(self) -> Traits:
        return self.array_layer.traits if self.array_layer else _USERS_TRAITS

    @property
    def type(self) -> str:
        return self.param.type

    @property
    def named_engine(self) -> Engine | None:
        return Registry.engines.get(self.engine)

    @property
    def planned(self) -> bool:
        """Otherwise the layer runs itself, and its shapes may depend on data."""
        return self.traits.placement == "planned"

    @property
    def cuts_pass(self) -> bool:
        """It shares no stage with other layers."""
        return not self.planned or getattr(self.layer, "runs_apart", False)

    @property
    def has_prelude(self) -> bool:
        return self.array_layer is not None and getattr(self.layer, "has_prelude", False)

    @property
    def saved(self) -> Sequence[Value]:
        return self.array_layer.saved_values if self.array_layer else ()

    @property
    def carried(self) -> Sequence[Value]:
        return self.array_layer.carried_values if self.array_layer else ()

    def op(self) -> Op | None:
        return self.array_layer.op() if self.array_layer else None

    def shapes(self) -> tuple[Shape, ...]:
        return tuple([value.shape for value in self.bottom + self.top + self.params])

    def blobs(self) -> tuple[list[Blob], list[Blob]]:
        return [blob_of(value) for value in self.bottom], [blob_of(value) for value in self.top]

    def setup(self) -> None:
        check_counts(self.param, self.traits, len(self.top))
        self._shape_in_place_tops()
        self.layer.setup(*self.blobs())
        check_settings(blocks.widened(self.param))
        self.params = [value_of(blob) for blob in self.layer.blobs]
        self._param_shapes = [value.shape for value in self.params]
        self.reshape()
        if not self.array_layer:  # as in Caffe, its first reshape may add some too
            self.params = [value_of(blob) for blob in self.layer.blobs]
            self.reshaped_for = self.shapes()

    def _shape_in_place_tops(self) -> None:
        """To a user's layer they are its bottoms, so it need not."""
        for position, old in () if self.array_layer else self.replaces.items():
            self.top[position].reshape(old.shape)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "of the objects that hold layers only a caffelite.Net can be copied or pickled; "
            "for a solver use snapshot() and restore()"
        )

    def is_reshaped(self) -> bool:
        return self.reshaped_for == self.shapes()

    def reshape(self) -> None:
        """A planned layer's shapes follow from its bottoms', so it is asked only when something changed."""
        if self.planned and self.is_reshaped():
            return
        self.reshaped_for = None
        with blame(self.place):
            if self.array_layer and (found := [value.shape for value in self.params]) != self._param_shapes:
                raise ModelError(f"its parameters were reshaped to {found}; they must be {self._param_shapes}")
            self._shape_in_place_tops()
            self.layer.reshape(*self.blobs())
        self.accept_shapes()

    def accept_shapes(self) -> None:
        with blame(self.place):
            for position, old in self.replaces.items():
                if (shape := self.top[position].shape) != old.shape:
                    name = self.top_names[position]
                    raise ModelError(f"cannot run in place: it turns {name!r} from shape {old.shape} into {shape}")
        for position, (value, weight) in enumerate(zip(self.top, self.loss_weights)):
            # As in Caffe, a loss weight lives in its top's diff, where users may change it.
            if weight and self._weighted_shapes.get(position) != value.shape:
                blob_of(value).diff[...] = weight
                self._weighted_shapes[position] = value.shape
        self.reshaped_for = self.shapes()


def check_counts(param: Any, traits: Traits, tops: int) -> None:
    _check_count("bottom", len(param.bottom), *traits.bottoms)
    _check_count("top", tops, *traits.tops)
    for field, kind, count in ("loss_weight", "top", tops), ("propagate_down", "bottom", len(param.bottom)):
        if (given := len(getattr(param, field))) not in (0, count):
            raise ModelError(f"has {given} {field} values for {count} {kind}s; give one for each, or none")


def _check_count(kind: str, count: int, fewest: int, most: int) -> None:
    if not fewest <= count <= most:
        allowed = str(most) if fewest == most else f"at least {fewest}" if most == ANY else f"{fewest} to {most}"
        raise ModelError(f"has {count} {kind}s; it takes {allowed}")
