"""The work that every side does, on a card and on a CPU."""

import dataclasses

from benchmarks.accelerator import findings
from benchmarks.workloads import LARGE_WORKLOADS, Control


@dataclasses.dataclass(frozen=True)
class Training(Control):
    members: int = 1
    dtype: str = "float32"
    """Of the products. Weights and losses are float32."""
    memory: str | None = None
    """GRU or MinGRU, after the hidden layers."""
    prefix: str = ""
    """Of an env that the host steps: `gymnasium:`, `atari:` or `torch:`."""

    memory_size = 128

    @property
    def is_atari(self):
        """Then DQN's convolutions come before the hidden layers, and the trunk is shared."""
        return self.prefix == "atari:"


@dataclasses.dataclass(frozen=True)
class Shape:
    """Of a Qwen2 model. The defaults are those of Qwen2.5-0.5B."""

    layers: int = 24
    width: int = 896
    mlp_width: int = 4864
    heads: int = 14
    kv_heads: int = 2
    vocabulary: int = 151_936
    tied: bool = True

    rope_theta = 1e6
    norm_epsilon = 1e-6

    @property
    def head_size(self):
        return self.width // self.heads

    @property
    def layer_weights(self):
        """In the matrices of all layers."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        return self.layers * self.width * (attention + 3 * self.mlp_width)

    @property
    def head_weights(self):
        return self.vocabulary * self.width

    @property
    def weights(self):
        return self.layer_weights + self.head_weights * (1 if self.tied else 2)


@dataclasses.dataclass(frozen=True)
class GRPO:
    """One gradient step for each rollout, with float32 master weights and bfloat16 matmuls."""

    shape: Shape
    prompts: int
    group_size: int
    shortest_prompt: int
    prompt_tokens: int
    new_tokens: int
    peer_batch_tokens: int
    """In a peer's micro-batch: few large ones save it Python overhead. jaxppo chooses its own."""
    stop_tokens: int = 0
    """How many tokens stop a completion. Random weights find all about equally likely."""
    lora_rank: int = 0
    """0 trains all weights."""
    iterations: int = 5

    learning_rate = 1e-6
    kl_coef = 0.04
    lora_alpha = 32.0

    @property
    def rows(self):
        return self.prompts * self.group_size

    @property
    def slots(self):
        """In a row of a cache. Attention's kernels want a multiple of 16."""
        return -(-(self.prompt_tokens + self.new_tokens) // 16) * 16

    @property
    def is_ragged(self):
        return bool(self.stop_tokens) or self.shortest_prompt < self.prompt_tokens

    @property
    def stop_ids(self):
        """The vocabulary's last, which no prompt holds."""
        return range(self.shape.vocabulary - self.stop_tokens, self.shape.vocabulary)

    @property
    def running_shares(self):
        """The share of the rows that is expected to take each step of decoding."""
        going_on = 1 - self.stop_tokens / self.shape.vocabulary
        return [going_on**step for step in range(self.new_tokens)]

    @property
    def steps(self):
        """The new tokens that an iteration is expected to have."""
        return round(self.rows * sum(self.running_shares))


@dataclasses.dataclass(frozen=True)
class SFT:
    """All weights are trained on one batch again and again, so every side has the same tokens."""

    shape: Shape
    rows: int
    shortest: int
    longest: int
    peer_micro_batches: int
    iterations: int = 6

    learning_rate = 1e-5

    @property
    def lengths(self):
        span = self.longest - self.shortest
        return [self.shortest + span * row // (self.rows - 1) for row in range(self.rows)]

    @property
    def prompt_lengths(self):
        return [length // 4 for length in self.lengths]

    @property
    def steps(self):
        return sum(self.lengths)

    @property
    def trained_tokens(self):
        return self.steps - sum(self.prompt_lengths)


_7B = Shape(28, 3584, 18_944, 28, 4, 152_064, tied=False)
_TINY = Shape(1, 32, 64, 4, 2, 512)
# Ten iterations would be over too soon to time.
_WIDE = Training(**vars(LARGE_WORKLOADS["wide-large"]) | {"iterations": 200})
_CONTROL = {
    "wide-large": _WIDE,
    "wide-large-bf16": dataclasses.replace(_WIDE, dtype="bfloat16"),
    "seeds": Training("CartPole-v1", envs=16, iterations=20, members=2048),
    "gru": Training("CartPole-v1", envs=1024, iterations=40, hidden=(64,), memory="GRU"),
    "mingru": Training("CartPole-v1", envs=1024, iterations=100, hidden=(64,), memory="MinGRU"),
    "pong": Training("Pong", envs=64, iterations=12, hidden=(512,), prefix="atari:"),
    "halfcheetah": Training("HalfCheetah-v5", envs=64, iterations=24, prefix="gymnasium:"),
    "gym-cartpole": Training("CartPole-v1", envs=8, iterations=24, prefix="gymnasium:"),
    "vec-env": Training(
        "Joints", 4096, 24, 24, 5, learning_rate=1e-3, hidden=(512, 256, 128), prefix="torch:"
    ),
}
_ON_CARD = _CONTROL | {
    "grpo": GRPO(Shape(), 8, 8, 128, 128, new_tokens=128, peer_batch_tokens=16_384),
    "sft-ragged": SFT(Shape(), 32, 512, 2048, peer_micro_batches=4),
    "grpo-ragged": GRPO(
        Shape(), 32, 8, 60, 200, new_tokens=1024, peer_batch_tokens=12_288, stop_tokens=420
    ),
    "grpo-7b": GRPO(_7B, 8, 8, 60, 200, new_tokens=256, peer_batch_tokens=4096, lora_rank=16),
}
_ON_CPU = {
    **{
        name: dataclasses.replace(
            work, envs=4, rollout_steps=16, epochs=1, iterations=8, members=min(work.members, 4)
        )
        for name, work in _CONTROL.items()
    },
    "grpo": GRPO(_TINY, 2, 4, 8, 8, new_tokens=8, peer_batch_tokens=64),
    "sft-ragged": SFT(_TINY, 4, 8, 32, peer_micro_batches=2),
    "grpo-ragged": GRPO(_TINY, 2, 4, 5, 8, new_tokens=8, peer_batch_tokens=64, stop_tokens=128),
    "grpo-7b": GRPO(
        dataclasses.replace(_TINY, tied=False), 2, 4, 5, 8, 8, peer_batch_tokens=64, lora_rank=2
    ),
}


def table(on_card):
    return _ON_CARD if on_card else _ON_CPU


def of(workload):
    return table(findings.on_card())[workload]


def for_checks():
    """A card's keep the real width and vocabulary. Each layer would only add compile time."""
    work = dataclasses.replace(of("grpo"), prompts=4, group_size=4, iterations=2)
    shape = dataclasses.replace(work.shape, layers=min(work.shape.layers, 2))
    return dataclasses.replace(work, shape=shape, new_tokens=min(work.new_tokens, 32))


def caption(work):
    match work:
        case GRPO():
            prompt = " to ".join(map(str, sorted({work.shortest_prompt, work.prompt_tokens})))
            mean = f", {work.steps / work.rows:.0f} on average" * bool(work.stop_tokens)
            return (
                f"{_model(work.shape)}{f', LoRA of rank {work.lora_rank}' * bool(work.lora_rank)}; "
                f"{work.prompts} x {work.group_size} rows, with prompts of {prompt} tokens and "
                f"{'up to ' * bool(mean)}{work.new_tokens:,} new ones{mean}. A step is a new token."
            )
        case SFT():
            return (
                f"{_model(work.shape)}; {work.rows} rows of {work.shortest} to {work.longest:,} "
                "tokens, the last three quarters trained. A step is a token."
            )
        case Training():
            seeds = f"{work.members:,} seeds of " * (work.members > 1)
            trunk = "one trunk with DQN's convolutions and " * work.is_atari
            memory = f" and a {work.memory} of {work.memory_size}" * bool(work.memory)
            return (
                f"{seeds}{work.prefix}{work.env}, {work.envs:,} envs x {work.rollout_steps} steps, "
                f"{trunk}hidden layers of {' x '.join(map(str, work.hidden))}{memory}, "
                f"{work.dtype}, {work.epochs} x {work.minibatches} gradient steps."
            )
    return ""


def _model(shape):
    return (
        f"Qwen2 of depth {shape.layers} and width {shape.width:,}, with {shape.vocabulary:,} tokens"
    )
