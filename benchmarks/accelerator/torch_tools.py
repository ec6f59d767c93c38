"""What the plain-PyTorch peers share."""

import functools
import itertools
import sys
import time

import torch

from benchmarks.accelerator import findings

_WARM_UP_CALLS = 2


def open_device():
    """Returns the device that jaxppo was timed on, or ends the stage if PyTorch cannot use it."""
    if not findings.on_card():
        return torch.device("cpu")
    if not torch.cuda.is_available():
        findings.not_run("timing", "this PyTorch cannot use the card")
        sys.exit()
    torch.set_float32_matmul_precision("high")  # TF32, which is JAX's default.
    return torch.zeros(1, device="cuda").device


def compiler(option):
    """Returns what is applied to each function that torch.compile could fuse."""
    return functools.partial(torch.compile, dynamic=False) if option == "compile" else lambda f: f


def replayed(function, device):
    """Makes a CUDA graph of a function that works in place, so that Python's cost is paid once."""
    if device.type != "cuda":
        return function
    graph, side, calls = torch.cuda.CUDAGraph(), torch.cuda.Stream(), itertools.count()

    def call():
        number = next(calls)
        if number < _WARM_UP_CALLS:
            # Libraries set themselves up in the first calls, which a capture does not allow.
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                function()
            torch.cuda.current_stream().wait_stream(side)
            return
        if number == _WARM_UP_CALLS:
            with torch.cuda.graph(graph, stream=side):
                function()
        graph.replay()

    return call


def time_iterations(iterate, count, steps, start, device):
    """`iterate` returns its mean return as a Python number, and so waits for the device."""
    ends = []
    for _ in range(count):
        last_return = iterate()
        ends.append(time.perf_counter())
    note = "CUDA graphs, no logs" if device.type == "cuda" else "no logs"
    findings.timing(ends, ends[-1] - start, steps, last_return, note)
