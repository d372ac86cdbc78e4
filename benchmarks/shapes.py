"""The shapes on which the softmax family is timed, as (outer, channels, inner)."""

SHAPES = {
    "ten-classes": (8_388_608, 10, 1),
    "attention-128": (1_048_576, 128, 1),
    "imagenet": (131_072, 1000, 1),
    "row-4k": (32_768, 4096, 1),
    "vocab-32k": (4096, 32_768, 1),
    "vocab-gpt2": (4096, 50_257, 1),
    "vocab-128k": (2048, 131_072, 1),
    "vocab-256k": (1024, 262_144, 1),
    "few-long-rows": (32, 4_194_304, 1),
    "binary-mask": (64, 2, 1024 * 1024),
    "voc-21": (24, 21, 512 * 512),
    "cityscapes-19-odd": (24, 19, 513 * 513),
    "ade-150": (16, 150, 256 * 256),
    "dense-1000": (512, 1000, 14 * 14),
}
