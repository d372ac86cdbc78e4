from ..errors import ModelError
from ..layer import Blobs, register_layer
from .base import ANY, ArrayLayer, Traits


@register_layer("Input")
class InputLayer(ArrayLayer):
    """Blobs that the user fills and may reshape."""

    traits = Traits(bottoms=(0, 0), tops=(1, ANY), backward_reads="neither", role="input")
    settings_field = "input_param"

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        shapes = list(self.settings.shape)
        if len(shapes) not in (0, 1, len(top)):
            raise ModelError(f"give one shape, or one for each of the {len(top)} tops, not {len(shapes)}")
        for blob, shape in zip(top, shapes * len(top)):
            blob.reshape(*shape.dim)
