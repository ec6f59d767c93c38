"""The plan that an RLHF run prints before it starts."""

import numpy as np

from jaxppo.lm.stages.collector import RLHFCollector
from jaxppo.lm.stages.plan_lines import layout_line, marked_line, model_line, size_line
from jaxppo.lm.stages.prompt_checks import PromptStats
from jaxppo.lm.stages.settings import RLHFSettings


def overview(
    config: RLHFSettings,
    collector: RLHFCollector,
    prompts: PromptStats,
    held_out: PromptStats | None = None,
) -> dict[str, str]:
    sampler, env, per_batch = collector.sampler, collector.env, collector.prompts_per_batch
    draws = config.iterations * per_batch
    passes = np.format_float_positional(draws / prompts.rows, 4, fractional=False, trim="-")
    legacy = ", read as by the jaxppo that began this run" * sampler.tokenizer.tokenization.legacy
    lines = {
        "model": model_line(config, sampler.policy.model, sampler.tokenizer.source),
        "prompts": f"{prompts.rows:,}, in {passes} passes{prompts.notes}",
        "layout": prompts.layouts,
        "column": prompts.columns,
        "example": prompts.example + legacy,
        "rollout": (
            f"{config.algorithm}, {config.batch_size} completions of {per_batch} prompts, up to "
            f"{config.max_new_tokens} tokens each"
        ),
    }
    if config.redraws:
        lines["rollout"] += f", and up to {config.redraws} more batches for groups of equal scores"
    if config.prompts is None:
        lines["prompts"] = f"from the env{prompts.notes}"
    if env:
        others = ["an env"] * env.gives_reward + [f"the tool {x.__name__}" for x in config.tools]
        lines["turns"] = f"up to {config.max_turns}, with {' and '.join(others)}"
        lines["a call"] = repr(env.form.example) if env.form else ""
    if held_out:
        other = held_out.columns not in ("", prompts.columns)
        columns = f", from the column {held_out.columns}" * other
        lines["held out"] = f"{held_out.rows:,} prompts{columns}{held_out.notes}"
    if (mixed := collector.supervised) is not None:
        lines["mixed in"] = f"{size_line(mixed)} ({layout_line(mixed)})"
        lines["such as"] = marked_line(mixed, 0, sampler.tokenizer)
    return {label: text for label, text in lines.items() if text}
