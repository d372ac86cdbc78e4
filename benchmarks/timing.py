"""Median times of calls that have been warmed up, in seconds."""

import statistics
import time

import torch


def on_gpu(call, calls=10, repeats=7):
    """Between CUDA events, on the default stream, which caffelite and PyTorch share."""
    for _ in range(3):
        call()
    times = []
    for _ in range(repeats):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        call()  # so that the GPU is busy while the first timed call is queued
        start.record()
        for _ in range(calls):
            call()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3 / calls)
    return statistics.median(times)


def as_graph(call):
    """A PyTorch call captured as a CUDA graph, so that none of its host work is timed. Also returns its result."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()
    with torch.cuda.graph(graph, stream=stream):
        result = call()
    graph.replay()
    return graph.replay, result


def on_cpu(calls, rounds=7):
    """Times each of a dict of calls. They take turns, so that a drift in the machine's speed touches all alike."""
    times = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(0.02)  # lets the previous contender's threads stop spinning
            call()
            for _ in range(2):
                start = time.perf_counter()
                call()
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(each) for name, each in times.items()}
