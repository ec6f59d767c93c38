"""What the plain-PyTorch peers share."""

import functools
import itertools
import sys
import time

import torch

from benchmarks.accelerator import findings

_WARM_UP_CALLS = 2
CALLS_TO_CAPTURE = _WARM_UP_CALLS + 1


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
    if option != "compile":
        return lambda function, **_: function
    torch._dynamo.config.recompile_limit = 32  # Past it, a function would run uncompiled.
    return functools.partial(torch.compile, dynamic=False)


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


def time_iterations(iterate, count, start, device, note=""):
    """`iterate` returns its mean return, and the steps that it took."""
    ends, steps = [], []
    for index in range(count):
        if index == CALLS_TO_CAPTURE:
            start += findings.wait_for_turn()
        last_return, taken = iterate()
        if device.type == "cuda":
            torch.cuda.synchronize()
        ends.append(time.perf_counter() - start)
        steps.append(taken)
    note += "CUDA graphs, no logs" if device.type == "cuda" else "no logs"
    findings.timing(ends, ends[-1], steps, last_return, note)
