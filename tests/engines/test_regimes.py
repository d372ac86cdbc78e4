"""Whatever the shape, the chosen traversal covers it and fits the GPU."""

from hypothesis import assume, given, settings
from hypothesis import strategies as st

from caffelite import ops
from caffelite.devices.cuda import Chip
from caffelite.devices.formats import BFLOAT16, FLOAT32, FLOAT64, Extent
from caffelite.engines.fused.jobs import gradient_job, loss_job, softmax_job
from caffelite.engines.fused.regimes import choose


def sizes(most_bits):
    return st.builds(lambda bits, off: max(1, 2**bits + off), st.integers(0, most_bits), st.integers(-40, 40))


ELEMENTS, FLAGS = st.sampled_from([BFLOAT16, FLOAT32, FLOAT64]), st.booleans()
TARGETS = st.sampled_from([ops.Labels(2), ops.Labels(2, smoothing=0.1), "divergence"])
RESULTS = st.sampled_from(["LOSS", "INPUT_GRADIENT", "RECALLED_GRADIENT"])
CHIPS = [
    Chip("", (6, 1), 2, 0, 48 << 10),
    Chip("", (7, 5), 14, 0, 64 << 10),
    Chip("", (8, 6), 82, 0, 99 << 10),
    Chip("", (9, 0), 132, 0, 227 << 10),
]


@settings(max_examples=2000)
@given(
    st.builds(softmax_job, ELEMENTS, FLAGS)
    | st.builds(gradient_job, ELEMENTS, FLAGS)
    | st.builds(loss_job, ELEMENTS, TARGETS, FLAGS, RESULTS),
    FLAGS,
    st.builds(Extent, sizes(12), sizes(25) | sizes(10), st.just(1) | sizes(10) | sizes(26)),
    st.sampled_from(CHIPS),
)
def test_regime_covers_the_shape(job, apart, extent, chip):
    assume(extent.channels * extent.inner < 2**36)
    regime, pack = choose(job._replace(apart=apart), extent, chip), job.element.per_pack
    worst_lead = max(row * extent.channels % regime.alignment for row in range(64))
    assert regime.blocks >= 1 and regime.threads % 32 == 0 and (apart or not regime.halo)
    assert regime.shared + 512 * (not job.writes) <= chip.shared_memory
    assert chip.capability >= (9, 0) or not regime.kernel.startswith("cluster")
    if regime.kernel == "rows":
        group, packs, _ = regime.sizes
        assert group * packs * pack >= extent.channels + worst_lead
        assert regime.blocks * regime.threads // group >= extent.outer
    elif regime.kernel in ("long_rows", "cluster_rows"):
        stretches = regime.sizes[0] if regime.kernel == "cluster_rows" else regime.parts * regime.tiles
        assert regime.span <= regime.threads * regime.sizes[1] * pack and regime.span % regime.alignment == 0
        assert stretches * regime.span >= extent.channels + worst_lead
        assert regime.parts == 1 or not job.sums or regime.blocks <= chip.multiprocessors * regime.sizes[0]
        assert regime.blocks % regime.parts == 0
    elif regime.kernel == "tiles":
        check_tiles(job, extent, regime)
    elif regime.kernel == "strips":
        check_strips(job, extent, chip, regime)
    elif regime.kernel != "tiny_rows":
        blocks, (lanes, width, depth) = (1, regime.sizes[1:4]) if regime.kernel == "columns" else (8, regime.sizes[2:])
        down = blocks * regime.threads // lanes
        assert extent.inner % width == 0 and regime.tiles * depth * down >= extent.channels
        assert regime.tiles > 1 or (depth - 1) * down < extent.channels  # only the last load is checked
        assert down == 1 or width * lanes <= regime.threads
        summaries = (regime.threads // max(lanes, 32) + 1) * width * lanes * 4 * job.words * (3 if job.writes else 4)
        assert down == 1 or summaries <= 48 << 10
        assert regime.tiles == 1 or not job.writes


def check_tiles(job, extent, regime):
    (least, most), pack = regime.sizes, job.element.per_pack
    assert regime.blocks == regime.tiles == -(-extent.outer // regime.span) * regime.strips
    assert (regime.strips - 1) * regime.width < extent.inner <= regime.strips * regime.width
    if not (job.sums or job.writes):
        return
    assert least * regime.lanes <= extent.channels <= most * regime.lanes and (regime.lanes == 1 or most > 8)
    assert regime.span * extent.channels * regime.pitch + 2 * pack - 1 <= regime.slots * pack
    assert regime.slots * pack * regime.pitch < 2**31  # its divisions are exact
    if regime.strips > 1:
        assert (extent.inner - regime.pitch) % (2 * pack) == 0 and regime.halo <= regime.width
        assert regime.pitch >= regime.width + regime.halo + 2 * pack - 1


def check_strips(job, extent, chip, regime):
    pack, whole = job.element.per_pack, regime.strips == 1
    assert (regime.strips - 1) * regime.width < extent.inner <= regime.strips * regime.width
    assert regime.span * regime.step * extent.inner >= extent.channels * extent.inner + whole * (regime.alignment - 1)
    assert regime.step * extent.inner % regime.alignment == 0 == regime.alignment % pack
    assert 0 < regime.slots <= regime.tiles and regime.tiles * 4 >= regime.span * job.inputs
    assert regime.threads <= 512 and regime.blocks % regime.parts == 0
    if whole:
        assert regime.lanes * pack == regime.step * extent.inner and regime.lanes <= regime.parts * regime.threads
        assert regime.rows * extent.inner >= regime.threads * pack
    else:
        lead = (regime.alignment - 1) * (extent.inner % regime.alignment > 0)
        assert regime.lanes * pack >= regime.width + regime.halo + lead and regime.halo <= regime.width
        assert regime.rows * regime.lanes <= regime.threads and regime.step <= regime.rows * regime.parts
    if regime.parts > 1 and job.sums:  # its blocks wait for each other
        each = -(-regime.blocks // chip.multiprocessors)
        assert each * regime.threads <= 512 and each * (regime.shared + 1024) <= chip.shared_memory + 1024
