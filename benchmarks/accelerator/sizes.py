"""The work that every side does, on a card and on a CPU."""

import dataclasses

from benchmarks.accelerator import findings
from benchmarks.workloads import LARGE_WORKLOADS, Control


@dataclasses.dataclass(frozen=True)
class Seeds(Control):
    members: int = 1


@dataclasses.dataclass(frozen=True)
class Shape:
    """Of a Qwen2 model. The defaults are those of Qwen2.5-0.5B."""

    layers: int = 24
    width: int = 896
    mlp_width: int = 4864
    heads: int = 14
    kv_heads: int = 2
    vocabulary: int = 151_936

    rope_theta = 1e6
    norm_epsilon = 1e-6

    @property
    def head_size(self):
        return self.width // self.heads


@dataclasses.dataclass(frozen=True)
class GRPO:
    """All weights are trained, with float32 masters and bfloat16 products, in one gradient step.

    No token stops a completion, so every side does the same work.
    """

    shape: Shape
    prompts: int
    group_size: int
    prompt_tokens: int
    new_tokens: int
    micro_batches: int
    iterations: int = 5

    learning_rate = 1e-6
    kl_coef = 0.04

    @property
    def rows(self):
        return self.prompts * self.group_size

    @property
    def steps(self):
        return self.rows * self.new_tokens


_ON_CARD = {
    # Ten iterations would be over too soon to time.
    "wide-large": dataclasses.replace(LARGE_WORKLOADS["wide-large"], iterations=200),
    "seeds": Seeds("CartPole-v1", envs=16, iterations=20, members=2048),
    "grpo": GRPO(Shape(), 8, 8, prompt_tokens=128, new_tokens=128, micro_batches=4),
}
_ON_CPU = {
    "wide-large": dataclasses.replace(_ON_CARD["wide-large"], envs=8, iterations=8),
    "seeds": Seeds("CartPole-v1", envs=4, iterations=8, members=4),
    "grpo": GRPO(Shape(1, 32, 64, 4, 2, 512), 2, 4, prompt_tokens=8, new_tokens=8, micro_batches=2),
}


def of(workload):
    return (_ON_CARD if findings.on_card() else _ON_CPU)[workload]


def for_checks():
    """A card's keep the real width and vocabulary. Each layer would only add compile time."""
    work = dataclasses.replace(of("grpo"), prompts=4, group_size=4, micro_batches=2, iterations=2)
    shape = dataclasses.replace(work.shape, layers=min(work.shape.layers, 2))
    return dataclasses.replace(work, shape=shape, new_tokens=min(work.new_tokens, 32))


def caption(workload, on_card):
    match work := (_ON_CARD if on_card else _ON_CPU).get(workload):
        case GRPO(shape=shape):
            return (
                f"Qwen2 of depth {shape.layers} and width {shape.width}, with "
                f"{shape.vocabulary:,} tokens; {work.prompts} x {work.group_size} completions of "
                f"{work.prompt_tokens} + {work.new_tokens} tokens. A step is a new token."
            )
        case Control():
            seeds = f"{work.members:,} seeds of " if isinstance(work, Seeds) else ""
            return (
                f"{seeds}{work.env}, {work.envs:,} envs x {work.rollout_steps} steps, hidden "
                f"layers {work.hidden}, {work.epochs} x {work.minibatches} gradient steps."
            )
    return ""
