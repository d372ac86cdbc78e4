from ...layer import Blobs, register_layer
from ..base import ArrayLayer, Traits, positive


@register_layer("ContinuationIndicator")
class ContinuationIndicatorLayer(ArrayLayer):
    """y[t, n] = 0 at the first step and 1 after it: a recurrent layer's second bottom, for whole sequences."""

    traits = Traits(bottoms=(0, 0), tops=(1, 1), backward_reads="neither", tops_with_gradient=0)
    settings_field = "continuation_indicator_param"

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        top[0].reshape([positive(name, getattr(self.settings, name)) for name in ("time_step", "batch_size")])

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        top[0].data[:1] = 0
        top[0].data[1:] = 1
