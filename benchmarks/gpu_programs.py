"""What XLA's GPU compiler builds for the workloads of `make accelerator`, for an H100.

It needs that compiler, which `make test-gpu-compile` installs, and no card:
PYTHONPATH=.venv-gpu-compiler JAX_PLATFORMS=cpu python -m benchmarks.gpu_programs [PART ...]

The parts are control, grpo, pairs and memory. Without any, all run.
"""

import os
import sys
import tempfile
from pathlib import Path

import jax

import jaxppo

sys.path.append(str(Path(__file__).parents[1] / "tests"))

import h100
import h100_language
import hlo
from language_shapes import long_fine_tuning, workload


def processor_seconds():
    """With those of the assembler, which is a process of its own."""
    return sum(os.times()[:4])


def control(_):
    networks = jaxppo.networks
    configs = {
        f"wide-large, {x}": h100.WIDE_LARGE.replace(dtype=x) for x in ("float32", "bfloat16")
    }
    for kind in (networks.GRU, networks.LSTM, networks.MinGRU):
        configs[f"{kind.__name__} of 128"] = h100.RECURRENT.replace(network=kind(128))
    for name, config in configs.items():
        operations = hlo.operations(h100.main_program(config, 1))
        moved, kernels = hlo.bytes_moved(operations), hlo.kernels(operations)
        print(f"{name}: {kernels:,} kernels and {moved / 1e9:.1f} GB an iteration", flush=True)


def grpo(folder):
    """With the tests' options, which spare the optimisation of machine code. Nothing is tuned."""
    for lora in (None, jaxppo.lm.LoRA()):
        config, *_ = workload(folder, "grpo", ignore_eos=False, lora=lora)
        built, seconds = {}, {}
        with h100_language.lowered(config) as lowered:
            for name in ("generation", "scoring", "update"):
                start = processor_seconds()
                built[name] = h100_language.compiled(getattr(lowered, name))
                seconds[name] = processor_seconds() - start
        kernels = [hlo.kernels(x) for x in h100_language.decoding_loops(built["generation"])]
        print(
            f"grpo with a stop token, {'LoRA' if lora else 'all weights'}: "
            f"{' and '.join(map(str, kernels))} kernels a token in its decoding loops; "
            f"{sum(seconds.values()):.1f} processor seconds to compile "
            f"({', '.join(f'{name} {x:.1f}' for name, x in seconds.items())})",
            flush=True,
        )


def pairs(folder):
    for name in ("grpo", "grpo-ragged", "sft-ragged"):
        found = h100_language.attention_pairs(*workload(folder, name))
        print(
            f"{name}: attention is given {found.scored / found.needed:.2f} times the pairs that "
            f"the rows need, with a shared prompt's counted once. Whole blocks make that "
            f"{found.in_blocks / found.needed:.2f} ({found.in_blocks / found.apart:.2f} times what "
            f"the rows need apart), and a block for each empty line "
            f"{(found.in_blocks + found.idle) / found.needed:.2f}",
            flush=True,
        )


def memory(folder):
    for tokens in (2048, 16_384):
        config = long_fine_tuning(folder, tokens)
        needed = h100.bytes_needed(h100_language.stage_update(config))
        estimate = sum(jaxppo.dry_run(config).values())
        print(
            f"Qwen2.5-7B, LoRA, remat, rows of {tokens:,} tokens: {needed / 1e9:.1f} GB, and "
            f"{estimate / 1e9:.1f} GB by a dry run",
            flush=True,
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (control, grpo, pairs, memory)}
    if not set(sys.argv[1:]) <= set(parts):
        sys.exit(__doc__)
    jax.config.update("jax_enable_compilation_cache", False)  # Reading it back needs a card.
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](folder)
