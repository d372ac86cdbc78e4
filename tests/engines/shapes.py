"""Shapes on both sides of every edge between the softmax kernels' regimes."""

ROW_LENGTHS = [1, 2, 4, 7, 15, 16, 17, 31, 32, 33, 47, 48, 65, 128, 257, 1000, 1025, 2048, 2049, 4096, 4097]
ROW_LENGTHS += [8192, 8193, 16384, 16385, 32768, 32769, 50257]

ODD_STRIPS = [(2, 19, 1777), (2, 3, 9001), (2, 231, 777)]  # tiles or strips that end inside a sector

REGIME_SHAPES = [
    *ODD_STRIPS,
    *((601 if length < 200 else 5, length) for length in ROW_LENGTHS),
    (300, 40001),  # more rows than teams
    (3, 40004),  # a cluster, with rows that start inside a cache line
    (2, 131072),
    (2, 262144),
    (2, 262148),
    (2, 5_000_001),  # more than the GPU's registers hold
    (3, 2, 1028),
    (2, 8, 66),
    (2, 21, 52),
    (3, 19, 169),
    (3, 19, 1089),  # odd, with whole blocks inside one image
    (2, 32, 515),
    (2, 32, 40),
    (2, 33, 40),
    (2, 150, 68),
    (2, 300, 36),
    (3, 1000, 49),
    (1, 2000, 20),
    (3, 1000, 196),
    (2, 5000, 12),  # more channels than a block holds
    (1, 9000, 3),
    (700, 5, 2),
    (300, 21, 3),  # several slabs to a block, which start inside a pack
    (5, 411, 3),
    (3, 1023, 4),
    (3, 1365, 5),
    (2, 2049, 77),
    (3, 2051, 131),
    (2, 2050, 261),  # several strips to a slab
    (1, 2100, 392),
    (1, 12_001, 259),  # a whole slab, though a block covers few of its channels
    (2, 101, 1201),
    (2, 21, 1028),
    (1, 200_001, 7),  # a team that merges in two steps
]
