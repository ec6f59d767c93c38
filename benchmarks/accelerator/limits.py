"""The highest speed that a card's arithmetic and memory allow on each workload.

Only work that every implementation needs is counted: no padding, nothing computed twice, and a
prompt once for its whole group.
"""

import itertools

from benchmarks.accelerator import sizes

_ADAM_BYTES = 28  # It reads a gradient, and reads and writes a weight and two moments, in float32.


def steps_per_second(work, flops, bandwidth):
    """`flops` are those of bfloat16 products in a second, and `bandwidth` is bytes in a second.

    Returns None for an env that the host steps, whose limit is not the card's.
    """
    if isinstance(work, sizes.Training) and work.prefix:
        return None
    phases = {sizes.GRPO: _grpo, sizes.SFT: _sft}.get(type(work), _control)(work)
    seconds = sum(max(operations / flops, moved / bandwidth) for operations, moved in phases)
    return work.steps / seconds


# Each of these yields the operations and bytes of phases that cannot overlap.


def _control(work):
    """For one seed: more of them change no step's cost."""
    inputs, outputs = 4, 2 + 1  # CartPole's, for the actor and the critic.
    trunk = sum(a * b for a, b in itertools.pairwise((inputs, *work.hidden)))
    features = work.hidden[-1]
    if size := work.memory and work.memory_size:
        trunk += {"GRU": 3 * (features + size), "MinGRU": 2 * features}[work.memory] * size
    weights = 2 * trunk + (size or features) * outputs
    passes = 1 + 3 * work.epochs
    # TF32 products run at half of bfloat16's rate.
    yield (1 if work.dtype == "bfloat16" else 2) * (2 * weights * passes * work.steps), 0


def _sft(work):
    pairs = sum(map(_causal_pairs, work.lengths))
    yield 3 * _forward(work.shape, work.steps, work.trained_tokens, pairs), 0
    yield 0, _ADAM_BYTES * work.shape.weights


def _grpo(work):
    shape, prompt = work.shape, (work.shortest_prompt + work.prompt_tokens) / 2
    prompt_tokens, prompt_pairs = work.prompts * prompt, work.prompts * _causal_pairs(prompt)
    yield _forward(shape, prompt_tokens, 0, prompt_pairs), 0

    weight_bytes = 2 * (shape.layer_weights + shape.head_weights)
    slot_bytes = 2 * 2 * shape.layers * shape.kv_heads * shape.head_size
    pairs = prompt_pairs
    for step, share in enumerate(work.running_shares):
        rows = work.rows * share
        groups, batches = (1 - (1 - share) ** n for n in (work.group_size, work.rows))
        moved = batches * weight_bytes + slot_bytes * (groups * prompt_tokens + rows * step)
        pairs += (new_pairs := rows * (prompt + step))
        yield _forward(shape, rows, rows, new_pairs), moved

    # The reference's pass, the policy's, and a backward pass, which frozen weights halve.
    passes = 2 + (1 if work.lora_rank else 2)
    yield passes * _forward(shape, prompt_tokens + work.steps, work.steps, pairs), 0
    yield 0, 0 if work.lora_rank else _ADAM_BYTES * shape.weights


def _forward(shape, tokens, predictions, pairs):
    products = shape.layer_weights * tokens + shape.head_weights * predictions
    return 2 * products + 4 * shape.layers * shape.width * pairs


def _causal_pairs(length):
    return length * (length + 1) / 2
