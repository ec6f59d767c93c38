"""Checks memory use and its estimates. Each measurement runs in a process of its own.

python -m benchmarks.memory estimates | flat | prompts | table | others

The last two need XLA's GPU compiler, which `make test-gpu-compile` installs, and no card:
PYTHONPATH=.venv-gpu-compiler JAX_PLATFORMS=cpu python -m benchmarks.memory table
"""

import json
import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import psutil

import jaxppo

# Beside the runs of the table: other shapes, batches and lengths, at six layers.
OTHERS = {
    "Qwen2.5-0.5B, 2 x 4 cards, no remat, 128 x (128 + 384) tokens": (
        *("Qwen2.5-0.5B", 8, 128),
        {"model_shards": 4, "remat": False, "batch_size": 128, "max_new_tokens": 384},
    ),
    "Qwen3-0.6B, LoRA, float32, no remat, 32 x (64 + 128) tokens": (
        *("Qwen3-0.6B", 1, 64),
        {"lora": jaxppo.lm.LoRA(), "dtype": "float32", "remat": False, "micro_batches": 2}
        | {"batch_size": 32, "max_new_tokens": 128},
    ),
    "Qwen3-0.6B, GRPO, 8 whole copies, 256 x (512 + 1,024) tokens": (
        *("Qwen3-0.6B", 8, 512),
        {"algorithm": "grpo", "group_size": 8, "model_shards": 1, "micro_batches": 2}
        | {"batch_size": 256, "max_new_tokens": 1024},
    ),
}


def alone(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peak_megabytes():
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def length(prompts, completions):
    return [len(text) for text in completions]


def estimated_and_measured(name):
    if name.startswith("cartpole"):
        config = jaxppo.Config(env="CartPole-v1", num_envs=4, total_steps=1, epochs=1)
        if name == "cartpole, 4,096 envs":
            config = config.replace(num_envs=4096, network=jaxppo.networks.MLP((256, 256)))
    else:
        config = jaxppo.lm.RLHFConfig(
            model="distilbert/distilgpt2",
            prompts=["The film was long, and " * 8],
            reward=length,
            lora=jaxppo.lm.LoRA() if "LoRA" in name else None,
            dtype="float32",  # Or the dry run would count a card's bfloat16.
            **{"iterations": 1, "epochs": 1, "max_prompt_tokens": 32, "max_new_tokens": 32},
        )
    with tempfile.TemporaryDirectory() as folder:
        jaxppo.train(config.replace(run_dir=folder, quiet=True))
    return sum(jaxppo.dry_run(config.replace(quiet=True)).values()) / 1e6, peak_megabytes()


def estimates():
    for name in ("cartpole", "cartpole, 4,096 envs", "distilgpt2, LoRA", "distilgpt2"):
        estimate, peak = alone(estimated_and_measured, name)
        print(f"{name}: {estimate:,.0f} MB estimated, {peak:,.0f} MB peak", flush=True)


def flat():
    usual = jaxppo.presets.cartpole
    iterations = usual.total_steps // (usual.num_envs * usual.rollout_steps)

    def look(progress):
        if progress.iteration % iterations == 0:
            print(f"{progress.steps:,} steps: {psutil.Process().memory_info().rss / 1e6:,.0f} MB")

    with tempfile.TemporaryDirectory() as folder:
        long = {"total_steps": 10 * usual.total_steps, "checkpoint_every": iterations // 2}
        jaxppo.train(usual.replace(callbacks=[look], run_dir=folder, quiet=True, **long))


def load_cost(path):
    from jaxppo.lm.data.prompts import load_prompts, stream_indices

    start, before = time.process_time(), psutil.Process().memory_info().rss / 1e6
    loaded = load_prompts(path)
    assert loaded.fingerprint and len(loaded.take(stream_indices(0, 0, 32, len(loaded)))) == 32
    return time.process_time() - start, peak_megabytes() - before


def prompts():
    with tempfile.TemporaryDirectory() as folder:
        for lines in (100_000, 1_000_000):
            path = Path(folder, "prompts.jsonl")
            with path.open("w") as file:
                for number in range(lines):
                    row = {"prompt": f"Review number {number} says that the film", "id": number}
                    print(json.dumps(row), file=file)
            seconds, memory = alone(load_cost, path)
            size = path.stat().st_size / 1e6
            print(f"{lines:,} lines, {size:.0f} MB: {seconds:.1f} s, {memory:.0f} MB")


def estimated_and_compiled(shape, cards, prompt_tokens, fields, changes):
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from h100_language import programs
    from language_shapes import large_run, write_shape

    jax.config.update("jax_num_cpu_devices", cards)
    with tempfile.TemporaryDirectory() as folder:
        config = large_run(write_shape(folder, shape, **changes), cards, prompt_tokens, **fields)
        estimate, built = sum(jaxppo.dry_run(config).values()), programs(config)
    sampling = max(map(built.bytes_needed, (built.generation, built.scoring))) / 1e9
    update = built.bytes_needed(built.update) / 1e9
    return (
        f"{estimate / 1e9:.2f} GB estimated, {estimate / built.peak:.3f} times the compiler's "
        f"{sampling:.2f} to generate and score or {update:.2f} to update"
    )


def table():
    for shape in ("Llama-3.2-1B", "Llama-3.1-8B"):
        for lora in (None, jaxppo.lm.LoRA(rank=16)):
            for cards in (1, 8):
                figures = alone(estimated_and_compiled, shape, cards, 256, {"lora": lora}, {})
                trained = "LoRA" if lora else "all weights"
                print(f"{shape}, {trained}, {cards} cards: {figures}", flush=True)


def others():
    for name, run in OTHERS.items():
        figures = alone(estimated_and_compiled, *run, {"num_hidden_layers": 6})
        print(f"{name}: {figures}", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (estimates, flat, prompts, table, others)}
    if len(sys.argv) != 2 or sys.argv[1] not in parts:
        sys.exit(__doc__)
    parts[sys.argv[1]]()
