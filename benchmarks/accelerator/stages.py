"""Every stage, in the order in which they start, and the environment that each gets."""

import os

from benchmarks.accelerator.runner import Stage

_OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
# No compiler finds what an earlier run left: a relative path is in the stage's own folder.
_TIMED = {"JAX_ENABLE_COMPILATION_CACHE": "false", "TORCHINDUCTOR_CACHE_DIR": "compiled"}
_CHECKED = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # Checks share the card.
    # A resumed run reuses the programs of the unbroken one.
    "JAX_ENABLE_COMPILATION_CACHE": "true",
    "JAX_COMPILATION_CACHE_DIR": "compiled",
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
}
_QUICK_TO_COMPILE = [
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_parallel_codegen_split_count=1",
]

DEVICES = Stage("devices", f"{__package__}.machine:ask_jax", 30, variables=_CHECKED)
"""It runs before all others, which depend on the platform that it finds."""


def stages(platform):
    on_cpu = platform == "cpu"
    # Without stored bytecode, each stage would spend seconds on compiling its imports again.
    common = _OFFLINE | {"ACCELERATOR_PLATFORM": platform, "PYTHONDONTWRITEBYTECODE": ""}
    common |= {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""} if on_cpu else {}
    first_card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    one_device = {"JAX_NUM_CPU_DEVICES": "1", "CUDA_VISIBLE_DEVICES": first_card} | common

    def check(name, function, seconds, exact=False, devices=one_device):
        flags = [os.environ.get("XLA_FLAGS", "")]
        flags += _QUICK_TO_COMPILE * on_cpu
        flags += ["--xla_gpu_deterministic_ops=true"] * exact
        variables = devices | _CHECKED | {"XLA_FLAGS": " ".join(flags).strip()}
        return Stage(name, f"{__package__}.{function}", seconds, variables=variables)

    def timed(workload, side, function, seconds, *packages, options=(), spare=False):
        return Stage(
            name=f"{workload}, {side}",
            function=f"{__package__}.{function}",
            seconds=seconds,
            arguments=(workload, *options),
            variables=one_device | _TIMED,
            packages=packages,
            workload=workload,
            side=side,
            spare=spare,
        )

    def compiled(workload, function, seconds):
        side = "PyTorch with torch.compile"
        return timed(workload, side, function, seconds, "torch", options=["compile"], spare=True)

    sb3 = "Stable-Baselines3", "other_peers:sb3", 80, "torch", "stable-baselines3"
    return [
        check("GRPO", "check_language:grpo", 80, exact=True),
        check("PPO, LoRA, reward model", "check_language:ppo_with_lora", 80),
        check(
            "sharded", "check_language:sharded", 80, devices=common | {"JAX_NUM_CPU_DEVICES": "2"}
        ),
        check("fine-tuning, DPO", "check_language:fine_tuning_and_dpo", 80),
        check("precision", "check_precision:main", 80),
        check("dialogue, imitation", "check_control:dialogue_after_imitation", 80),
        check("compiled control", "check_control:compiled", 80, exact=True),
        check("sweep", "check_control:sweep", 60, exact=True),
        check("method", "check_control:method", 60, exact=True),
        check("recurrent", "check_control:recurrent", 60),
        check("images", "check_control:images", 60),
        check("host env", "check_control:host", 60),
        timed("wide-large", "jaxppo", "time_jaxppo:control", 35),
        timed("wide-large", "PyTorch", "torch_ppo:main", 20, "torch"),
        timed("grpo", "jaxppo", "time_jaxppo:grpo", 110),
        timed("grpo", "PyTorch", "torch_grpo:main", 40, "torch"),
        timed("seeds", "jaxppo", "time_jaxppo:seeds", 90),
        timed("seeds", "PyTorch", "torch_ppo:main", 25, "torch"),
        # On a CPU, torch.compile needs a C++ compiler and minutes.
        *[
            compiled("wide-large", "torch_ppo:main", 45),
            compiled("seeds", "torch_ppo:main", 45),
            compiled("grpo", "torch_grpo:main", 80),
        ]
        * (not on_cpu),
        timed("grpo", "TRL", "trl_grpo:main", 60, "torch", "trl", spare=True),
        timed("wide-large", *sb3, spare=True),
        timed("wide-large", "rejax", "other_peers:rejax", 40, "rejax", spare=True),
        timed("seeds", "rejax", "other_peers:rejax", 50, "rejax", spare=True),
    ]
