"""Signs of trouble in an RLHF run."""

import functools
from typing import Any

from jaxppo._config.ppo_health import ppo_check
from jaxppo.task import Check, Task, Warn
from jaxppo.types import Metrics

_EQUAL_ROLLOUTS, _CUT_ROLLOUTS = 5, 3


def checks(task: Task, config: Any, warn: Warn) -> list[Check]:
    needed, streak, all_cut = min(_EQUAL_ROLLOUTS, task.iterations), 0, 0

    def check_scores(iteration: int, metrics: Metrics) -> None:
        nonlocal streak
        equal_groups = metrics.get("rollout/equal_groups") == 1
        streak = streak + 1 if equal_groups or metrics.get("rollout/score_std") == 0 else 0
        if streak >= needed:
            same = "each group's completions" if equal_groups else "all completions"
            warn(
                "equal scores",
                f"For {needed} iterations, up to iteration {iteration}, {same} have had equal "
                "scores, which teach nothing. The reward may be blind to the completions, or the "
                "task too hard or too easy. Read some completions, see that max_new_tokens lets "
                "them finish, and try partial credit or a higher temperature.",
            )

    def check_lengths(iteration: int, metrics: Metrics) -> None:
        nonlocal all_cut
        is_cut = metrics.get("episode/unfinished", 0) == metrics.get("episode/count")
        all_cut = all_cut + 1 if is_cut and not config.ignore_eos else 0
        if all_cut >= min(_CUT_ROLLOUTS, task.iterations):
            limit = f"max_new_tokens ({config.max_new_tokens})"
            limit += f" or max_turns ({config.max_turns})" * bool(config.env or config.tools)
            warn(
                "all cut",
                f"Up to iteration {iteration}, every completion of the last {all_cut} rollouts was "
                f"cut at {limit}, so the reward sees only beginnings. Raise that, or give the "
                "stop_tokens or stop_strings with which the model ends. If completions are meant "
                "to have a fixed length, set ignore_eos=True.",
            )

    for_initial_kl = "Sampling and learning should agree, so please report this."
    if config.dtype != "float32":
        for_initial_kl = "Sampling and learning may round differently; try dtype='float32'."
    of_ppo = ppo_check(config, task.iterations, warn, for_initial_kl)
    return [of_ppo, check_scores, check_lengths, functools.partial(_check_left_out, warn)]


def _check_left_out(warn: Warn, iteration: int, metrics: Metrics) -> None:
    if unscored := metrics.get("episode/unscored"):
        warn(
            "unscored",
            f"In iteration {iteration}, every part of the reward gave None for {unscored} "
            "completions. Those are not trained on; episode/unscored counts them.",
        )
    if "rollout/left_out" in metrics and metrics["rollout/left_out"] == metrics["episode/count"]:
        warn(
            "all left out",
            f"Iteration {iteration} left out all its completions, as unfinished or without a "
            "score, and so learned nothing. Look at max_new_tokens, max_turns and the reward.",
        )
    faults = {x: metrics.get(f"episode/{x}_calls", 0) for x in ("malformed", "failed", "timed_out")}
    if sum(faults.values()) == metrics.get("episode/tool_calls", 0) > 0:
        warn(
            "all calls failed",
            f"No tool call of iteration {iteration} succeeded: {faults}. The model read the "
            "errors; to read them too, set save_completions.",
        )
