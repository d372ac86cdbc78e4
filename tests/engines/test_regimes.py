"""Whatever the shape, the chosen traversal covers it and fits the GPU."""

from hypothesis import given, settings
from hypothesis import strategies as st

from caffelite.devices.cuda import Chip
from caffelite.devices.formats import BFLOAT16, FLOAT32, FLOAT64, Extent
from caffelite.engines.fused.regimes import Job, choose


def sizes(most_bits):
    return st.builds(lambda bits, off: max(1, 2**bits + off), st.integers(0, most_bits), st.integers(-40, 40))


@settings(max_examples=2000)
@given(
    st.builds(Job, st.just(""), st.sampled_from([BFLOAT16, FLOAT32, FLOAT64]), st.integers(1, 2), st.booleans()),
    st.builds(Extent, sizes(12), sizes(25), st.just(1) | sizes(10)),
    st.builds(Chip, st.just(""), st.sampled_from([(7, 5), (9, 0)]), st.sampled_from([14, 132]), st.just(0)),
)
def test_regime_covers_the_shape(job, extent, chip):
    regime, pack = choose(job, extent, chip), job.element.per_pack
    worst_lead = max(row * extent.channels % max(regime.alignment, 1) for row in range(64))
    assert regime.blocks >= 1 and regime.threads in (128, 256, 512, 1024)
    assert chip.capability >= (9, 0) or not regime.kernel.startswith("cluster")
    if regime.kernel == "rows":
        group, packs, _ = regime.sizes
        assert group * packs * pack >= extent.channels + worst_lead
        assert regime.blocks * regime.threads // group >= extent.outer
    elif regime.kernel in ("long_rows", "cluster_rows"):
        stretches = regime.sizes[0] if regime.kernel == "cluster_rows" else regime.parts * regime.tiles
        assert regime.span <= regime.threads * regime.sizes[1] * pack and regime.span % regime.alignment == 0
        assert stretches * regime.span >= extent.channels + worst_lead
        assert regime.parts == 1 or regime.blocks <= chip.multiprocessors * regime.sizes[0]
        assert regime.blocks % regime.parts == 0
    elif regime.kernel == "slabs":
        packs, group, each = regime.sizes
        assert (each - 1) * group < extent.channels <= each * group and group <= regime.threads
        assert regime.span * extent.channels * extent.inner + pack - 1 <= packs * regime.threads * pack
        assert regime.blocks * regime.span >= extent.outer and job.inputs * packs * regime.threads * 16 <= 32 << 10
    elif regime.kernel == "strips":
        pack, whole = 4 // job.words, regime.alignment > 0
        lead = regime.alignment - 1 if whole else 0
        assert regime.parts * regime.tiles * regime.sizes[1] * regime.step * extent.inner >= (
            extent.channels * extent.inner + lead
        )
        assert (regime.strips - 1) * regime.width < extent.inner <= regime.strips * regime.width
        assert regime.step * extent.inner % pack == 0 and regime.width <= regime.threads
        assert regime.step * regime.width <= regime.threads * pack  # the table in shared memory
        if whole:
            assert regime.lanes * pack == regime.step * extent.inner >= regime.alignment
            assert regime.lanes <= regime.threads
        else:
            assert regime.lanes * pack >= regime.width + (pack - 1) * (extent.inner % pack > 0)
            assert 0 < regime.step * regime.lanes <= regime.threads
        assert regime.blocks == extent.outer * regime.strips * regime.parts + regime.lag
        assert regime.lag >= regime.parts if job.writes else regime.parts == 1 or regime.blocks <= 3 * 132
    elif regime.kernel != "tiny_rows":
        blocks, (lanes, width, depth) = (1, regime.sizes[1:4]) if regime.kernel == "columns" else (8, regime.sizes[2:])
        down = blocks * regime.threads // lanes
        assert extent.inner % width == 0 and regime.tiles * depth * down >= extent.channels
        assert regime.tiles > 1 or (depth - 1) * down < extent.channels  # only the last load is checked
        assert down == 1 or width * lanes <= regime.threads
        summaries = (regime.threads // max(lanes, 32) + 1) * width * lanes * 4 * job.words * (3 if job.writes else 4)
        assert down == 1 or summaries <= 48 << 10
