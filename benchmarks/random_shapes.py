"""Seeded shapes for the softmax family, as (outer, channels, inner)."""

import math
import random

LARGEST_SLAB = 2**28  # channels x inner


def random_shapes(seed, count, value_bytes=4, least_bytes=256 << 20, largest_slab=LARGEST_SLAB):
    """Log-uniform in channels (2 to 2^26) and inner (1 to 2^20). Each size is odd nine times in ten."""
    draw, shapes = random.Random(seed), []
    while len(shapes) < count:
        channels, inner = (int(2 ** draw.uniform(*bits)) | (draw.random() < 0.8) for bits in ((1, 26), (0, 20)))
        if channels * inner <= largest_slab:
            shapes.append((math.ceil(least_bytes / value_bytes / channels / inner), channels, inner))
    return shapes
