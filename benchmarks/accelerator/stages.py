"""Every stage, in the order in which they start, and the environment that each gets."""

import dataclasses
import os

from benchmarks.accelerator.runner import Stage

_OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
_UNCACHED = {"JAX_ENABLE_COMPILATION_CACHE": "false"}
# No compiler finds what an earlier run left: a relative path is in the stage's own folder.
_CACHED = {"JAX_ENABLE_COMPILATION_CACHE": "true", "XDG_CACHE_HOME": "compiled"}
_TIMED = _UNCACHED | {"TORCHINDUCTOR_CACHE_DIR": "compiled"}
_SHARING = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
_CHECKED = _UNCACHED | _SHARING
_WITHOUT_CARD = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
_QUICK_TO_COMPILE = [
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_parallel_codegen_split_count=1",
]

COMPILED = "PyTorch with torch.compile"
CARD_OFF = "with the card switched off"
ASYNC = "with async_rollouts"

DEVICES = Stage("devices", f"{__package__}.machine:ask_jax", 30, variables=_CHECKED)
"""It runs before all others, which depend on the platform that it finds."""


def stages(platform):
    on_cpu = platform == "cpu"
    # Without stored bytecode, each stage would spend seconds on compiling its imports again.
    common = _OFFLINE | {"ACCELERATOR_PLATFORM": platform, "PYTHONDONTWRITEBYTECODE": ""}
    # A CPU's stages have a core each, and are too small to time.
    common |= _WITHOUT_CARD | {"OMP_NUM_THREADS": "1"} if on_cpu else {}
    common_flags = [os.environ.get("XLA_FLAGS", ""), *_QUICK_TO_COMPILE * on_cpu]
    first_card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    one_device = {"JAX_NUM_CPU_DEVICES": "1", "CUDA_VISIBLE_DEVICES": first_card} | common

    def check(name, function, seconds, exact=False, cache=False, devices=one_device):
        flags = common_flags + ["--xla_gpu_deterministic_ops=true"] * exact
        # Tuning takes every core for a minute. The timings have it, and so does the cache.
        flags += ["--xla_gpu_autotune_level=0"] * (not cache)
        variables = devices | _CHECKED | (_CACHED if cache else {})
        variables |= {"XLA_FLAGS": " ".join(flags).strip()}
        return Stage(name, f"{__package__}.{function}", seconds, variables=variables)

    def timed(workload, side, function, seconds, *packages, options=(), turn=0, variant=""):
        variables = one_device | _TIMED | {"XLA_FLAGS": " ".join(common_flags).strip()}
        variables |= (_SHARING if turn else {}) | (_WITHOUT_CARD if variant == CARD_OFF else {})
        return Stage(
            name=f"{workload}, {side} {variant}".strip(),
            function=f"{__package__}.{function}",
            seconds=seconds,
            arguments=(workload, *options),
            variables=variables,
            packages=packages,
            workload=workload,
            side=side,
            variant=variant,
            turn_seconds=turn,
        )

    def pytorch(workload, function, seconds, seconds_to_compile, turn=0):
        longer = seconds + seconds_to_compile
        compiled = timed(
            workload, COMPILED, function, longer, "torch", options=["compile"], turn=turn
        )
        plain = timed(workload, "PyTorch", function, seconds, "torch", turn=turn)
        # On a CPU, torch.compile needs a C++ compiler and minutes.
        return [compiled] * (not on_cpu) + [plain]

    def control(workload, seconds, *packages, **settings):
        return timed(workload, "jaxppo", "time_jaxppo:control", seconds, *packages, **settings)

    def sb3(workload, turn, *packages):
        packages = "torch", "stable-baselines3", *packages
        return timed(workload, "Stable-Baselines3", "other_peers:sb3", 25, *packages, turn=turn)

    def on_host(workload, seconds, turn, *packages):
        return [
            control(workload, seconds, *packages, turn=turn),
            control(workload, seconds, *packages, turn=turn, variant=ASYNC, options=["async"]),
        ]

    def gymnasium(workload, turn, *packages):
        return [
            *on_host(workload, 35, turn, *packages),
            *[control(workload, 35, *packages, turn=turn, variant=CARD_OFF)] * (not on_cpu),
            sb3(workload, 2 * turn, *packages),
        ]

    def on_its_own(stage):
        """For a stage that checks that jaxppo shares the card without being told to."""
        variables = {name: x for name, x in stage.variables.items() if name not in _SHARING}
        return dataclasses.replace(stage, variables=variables)

    def grpo(name, **settings):
        return check(f"GRPO with {name}", "check_language:grpo", 130, **settings)

    two_devices, exact = common | {"JAX_NUM_CPU_DEVICES": "2"}, {"exact": True, "cache": True}
    return [
        grpo("deterministic ops and the cache", **exact),
        # The flag for deterministic ops does nothing on a CPU.
        *[grpo("deterministic ops", exact=True), grpo("the cache", cache=True), grpo("neither")]
        * (not on_cpu),
        check("PPO, LoRA, reward model", "check_language:ppo_with_lora", 100),
        check("refills", "check_language:refills", 100),
        check("turns", "check_language:turns", 100),
        check("tools", "check_language:tools", 100),
        check("fine-tuning, DPO", "check_language:fine_tuning_and_dpo", 100),
        check("precision", "check_precision:main", 100),
        # A CPU has no kernel for windows, and the tests cover its own way.
        *[check("windows", "check_precision:with_windows", 100, exact=True)] * (not on_cpu),
        check("sharded", "check_language:sharded", 100, devices=two_devices),
        check("dialogue, imitation", "check_control:dialogue_after_imitation", 80),
        check("compiled control", "check_control:compiled", 80, **exact),
        check("sweep", "check_control:sweep", 60, **exact),
        check("method", "check_control:method", 60, **exact),
        check("recurrent", "check_control:recurrent", 60),
        check("images", "check_control:images", 60),
        check("host env", "check_control:host", 60),
        timed("grpo", "jaxppo", "time_jaxppo:grpo", 80),
        *pytorch("grpo", "torch_grpo:main", 25, 40),
        timed("sft-ragged", "jaxppo", "time_jaxppo:sft", 70),
        timed("sft-ragged", "TRL", "trl_peers:sft", 70, "torch", "trl"),
        timed("grpo-ragged", "jaxppo", "time_jaxppo:grpo", 110),
        *pytorch("grpo-ragged", "torch_grpo:main", 60, 60),
        timed("grpo-7b", "jaxppo", "time_jaxppo:grpo", 140),
        *pytorch("grpo-7b", "torch_grpo:main", 60, 60),
        timed("grpo", "TRL", "trl_peers:grpo", 60, "torch", "trl"),
        control("wide-large", 40),
        *pytorch("wide-large", "torch_ppo:main", 25, 10),
        control("wide-large-bf16", 35),
        *pytorch("wide-large-bf16", "torch_ppo:main", 20, 10),
        timed("seeds", "jaxppo", "time_jaxppo:seeds", 50),
        *pytorch("seeds", "torch_ppo:main", 15, 10),
        # The rest take turns. Those that compile for longest come first, to do so together.
        timed("wide-large", "rejax", "other_peers:rejax", 60, "rejax", turn=12),
        timed("seeds", "rejax", "other_peers:rejax", 60, "rejax", turn=6),
        control("gru", 60, turn=8),
        *pytorch("gru", "torch_recurrent:main", 35, 25, turn=6),
        control("mingru", 60, turn=6),
        *pytorch("mingru", "torch_recurrent:main", 35, 25, turn=4),
        *on_host("pong", 60, 14, "ale-py"),
        timed("pong", "ALE alone", "other_peers:ale", 10, "ale-py", turn=7),
        *gymnasium("halfcheetah", 10, "mujoco", "imageio"),
        *gymnasium("gym-cartpole", 5),
        on_its_own(timed("vec-env", "jaxppo", "torch_env:ours", 35, "torch", turn=3)),
        timed("vec-env", "rsl_rl", "torch_env:rsl_rl", 25, "torch", "rsl-rl-lib", turn=4),
        sb3("wide-large", 30),
    ]


def matching(listed, word):
    """`checks`, a workload's name, or else a part of the stages' names."""
    if word == "checks":
        return [stage for stage in listed if not stage.workload]
    by_workload = [stage for stage in listed if stage.workload == word]
    return by_workload or [stage for stage in listed if word.lower() in stage.name.lower()]


def selected(listed, words, only=None):
    """Keeps the order. `only` is `jaxppo` or `peers`."""
    named = [stage for word in words for stage in matching(listed, word)] if words else listed
    return [
        stage
        for stage in listed
        if stage in named and only in (None, "jaxppo" if stage.side == "jaxppo" else "peers")
    ]
