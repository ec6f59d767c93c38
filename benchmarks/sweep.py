"""Times one sweep of CartPole over 32 seeds against 32 single runs, as whole processes.

python -m benchmarks.sweep [--singles N] [--cache]
python -m benchmarks.sweep --members   # 1,024 tiny members against 64
python -m benchmarks.sweep --kills     # a sweep that is killed again and again against a whole one
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[1]
MEMBERS = 32
# Its training costs next to nothing, so what grows with the members is the host's work.
TINY = {"num_envs": 1, "rollout_steps": 4, "epochs": 1, "minibatches": 1, "total_steps": 80}
TIMED_CALL = f"""
import sys, time, jaxppo
config, sweep = jaxppo.presets.cartpole.replace(**{TINY}, quiet=True), jaxppo.sweep
wall, processor = time.perf_counter(), time.process_time()
sweep(config, dict(seed=range(int(sys.argv[1]))), folders=False if sys.argv[2:] else None)
print(time.perf_counter() - wall, time.process_time() - processor)
"""


def environment(folder, name, cache):
    return os.environ | {
        "PYTHONPATH": str(ROOT),
        "JAX_ENABLE_COMPILATION_CACHE": str(cache).lower(),
        "JAX_COMPILATION_CACHE_DIR": str(folder / f"{name}-cache"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }


def timed(arguments, folder, cache):
    start = time.perf_counter()
    command = [sys.executable, "-m", "jaxppo", *arguments, "--quiet"]
    subprocess.run(command, cwd=folder, env=environment(folder, arguments[0], cache), check=True)
    return time.perf_counter() - start


def members(rounds=3):
    """Times whole calls of `sweep`, each in a new process without a compilation cache."""
    sizes = {"64": ["64"], "64 with folders=False": ["64", "packed"], "1,024": ["1024"]}
    times = {name: [] for name in sizes}
    for name in [*sizes] * rounds:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-W", "ignore", "-c", TIMED_CALL, *sizes[name]]
            settings = environment(Path(folder), "sweep", cache=False)
            printed = subprocess.check_output(command, cwd=folder, env=settings)
        times[name].append(list(map(float, printed.split())))
    medians = {name: np.median(each, axis=0) for name, each in times.items()}
    for name, (wall, processor) in medians.items():
        ratios = medians["1,024"] / medians[name]
        print(
            f"{name}: {wall:.1f} s, and {processor:.1f} s of processor time. "
            f"1,024 take {ratios[0]:.2f} and {ratios[1]:.2f} times that."
        )


def kills(folder, seeds=300, packs=(1, 9, 14, 27)):
    """Kills a sweep a random moment after each of some saves, and lets the last call finish."""
    from jaxppo._store.packs import Packs

    flags = [f"--{name.replace('_', '-')}={x}" for name, x in TINY.items()]
    command = [sys.executable, "-W", "ignore", "-m", "jaxppo", "sweep", "cartpole", *flags]
    command += ["--grid", f"seed=1..{seeds}", "--chunk-size=100", "--checkpoint-every=2", "--quiet"]
    options = {"cwd": folder, "env": environment(folder, "sweep", cache=True)}
    subprocess.run([*command, "--run-dir=whole"], check=True, **options)
    for number in packs:
        with subprocess.Popen([*command, "--run-dir=killed"], **options) as process:
            saved = folder / "killed" / "packs"
            while all(int(x.stem) < number for x in saved.glob("*.pack")):
                assert process.poll() is None, "The sweep ended before it was killed."
                time.sleep(0.001)
            time.sleep(random.uniform(0, 0.03))
            process.kill()
        in_a_save = ", inside a save" * any(saved.glob(".jaxppo-draft-*"))
        print(f"status {process.returncode} after pack {number}{in_a_save}", flush=True)
    subprocess.run([*command, "--run-dir=killed"], check=True, **options)

    def outcome(packs, seed):
        run = packs.read(f"seed={seed}")
        arrays = run.arrays("") | run.history()
        timed = "log", "counts.seconds", "time/seconds", "time/steps_per_second"
        return {name: x.tobytes() for name, x in arrays.items() if name not in timed}

    whole, killed = Packs(folder / "whole"), Packs(folder / "killed")
    same = sum(outcome(whole, seed) == outcome(killed, seed) for seed in range(1, seeds + 1))
    print(f"{same} of {seeds} members have the whole sweep's state, best weights and logs.")
    return same == seeds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--singles",
        type=int,
        default=MEMBERS,
        help=f"single runs to time; with fewer than {MEMBERS}, their total is an estimate",
    )
    parser.add_argument(
        "--cache",
        action="store_true",
        help="give each side a compilation cache, empty at first, so that only the first single "
        "run compiles",
    )
    parser.add_argument("--members", action="store_true", help="time 1,024 members against 64")
    parser.add_argument("--kills", action="store_true", help="check that a killed sweep resumes")
    flags = parser.parse_args()
    if flags.members:
        members()
        return
    if flags.kills:
        with tempfile.TemporaryDirectory() as name:
            sys.exit(not kills(Path(name)))
    if not 2 <= flags.singles <= MEMBERS:
        parser.error(f"--singles must be from 2 to {MEMBERS}")

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        grid = ["--grid", f"seed=0..{MEMBERS - 1}", "--run-dir", "sweep"]
        sweep = timed(["sweep", "cartpole", *grid], folder, flags.cache)
        (row,) = json.loads((folder / "sweep" / "summary.json").read_text())["rows"]
        score = f"mean return {row['mean']:.1f} over {row['seeds']} seeds"
        print(f"sweep: {sweep:.1f} s, {score}", flush=True)
        singles = []
        for seed in range(flags.singles):
            singles.append(timed(["train", "cartpole", "--seed", str(seed)], folder, flags.cache))
            print(f"single run {seed + 1}: {singles[-1]:.1f} s", flush=True)

    # The first run may be slower than the others, so it is counted once.
    total = singles[0] + (MEMBERS - 1) * statistics.fmean(singles[1:])
    basis = "all timed" if flags.singles == MEMBERS else f"ESTIMATED from {flags.singles} of them"
    print(f"{MEMBERS} single runs: {total:.0f} s ({basis})")
    print(f"The sweep takes {sweep / total:.2f} of their time.")


if __name__ == "__main__":
    main()
