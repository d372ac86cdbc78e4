"""Two names under which forks gave depthwise convolution a faster kernel. Here they share Convolution's."""

from ...layer import register_layer
from ..convolution import ConvolutionLayer


@register_layer("ConvolutionDepthwise")
class ConvolutionDepthwiseLayer(ConvolutionLayer):
    """y[:, c] = correlate(x[:, c], w[c]) + b[c]. As in its fork, `num_output` and `group` are not read."""

    def _groups(self, channels: int) -> int:
        return channels

    def _filter_count(self, channels: int) -> int:
        return channels


@register_layer("DepthwiseConvolution")
class DepthwiseConvolutionLayer(ConvolutionLayer):
    """y = Convolution(x), with the same settings. As in its fork, it is `group` that makes it depthwise."""
