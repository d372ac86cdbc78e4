"""What the host adds to a bf16 pass on the GPU, for each way of giving a net its input, and with weights' views held.

python benchmarks/host.py [--nets resnet50,vgg16]
"""

import argparse
import contextlib
import statistics
import time

import numpy as np
import race_nets

import caffelite

BATCHES = 8  # for forward_all


def milliseconds(call, repeats):
    times = []
    for _ in range(3 + repeats):
        caffelite.synchronize()
        start = time.perf_counter()
        call()
        caffelite.synchronize()
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times[3:])


def measure(net, timing=contextlib.nullcontext):
    """Every way must give the same bits."""
    import cupy

    blob, (output,) = net.blobs["data"], net.outputs
    pixels = np.random.default_rng(0).integers(4, size=blob.shape, dtype=np.uint8)
    x = pixels.astype(np.float32)
    on_gpu, many, repeats = cupy.asarray(x), np.concatenate([x] * BATCHES), 7 if blob.num > 1 else 50
    last = np.ascontiguousarray(x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)

    def assigned():
        blob.data[...] = x
        return net.forward()

    ways = {
        "forward(data=x)": lambda: net.forward(data=x),
        "uint8": lambda: net.forward(data=pixels),
        "channels last": lambda: net.forward(data=last),
        "CuPy": lambda: net.forward(data=on_gpu),
        "data[...] = x": assigned,
    }
    want = assigned()[output].copy()
    assert all(np.array_equal(way()[output], want) for way in ways.values())
    assert np.array_equal(net.forward_all(data=many)[output], np.concatenate([want] * BATCHES))
    with timing():
        found = {name: milliseconds(way, repeats) for name, way in {"forward_pass": net.forward_pass, **ways}.items()}
        found["forward_all, a batch"] = milliseconds(lambda: net.forward_all(data=many), repeats // 3) / BATCHES
        held = [each.data for blobs in net.params.values() for each in blobs]
        found["holding all weights"] = milliseconds(ways["forward(data=x)"], repeats)
    held[0] *= -1
    assert not np.array_equal(net.forward(data=x)[output], want)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nets", type=lambda text: text.split(","), default=["resnet50"])
    caffelite.set_mode_gpu()
    caffelite.init_log(2)
    for name in parser.parse_args().nets:
        columns = [measure(race_nets.Model(name, job).build("bf16")) for job in ("infer-1", "infer-128")]
        print(f"{name + ', ms':24}{'batch 1':>10}{'batch 128':>10}")
        for way in columns[0]:
            print(f"  {way:22}" + "".join(f"{column[way]:10.3f}" for column in columns), flush=True)


if __name__ == "__main__":
    main()
