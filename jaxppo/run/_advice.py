"""What to change for each sign of trouble, leaving out what a run has set already."""

from jaxppo._settings import Settings
from jaxppo.distributions import MAX_LOG_STD, MIN_LOG_STD

_NEAR_BOUND = 0.5
FOR_EQUAL_SCORES = (
    "The reward may be blind to the completions, or the task too hard or too easy. Read some "
    "completions, see that max_new_tokens lets them finish, and try partial credit or a higher "
    "temperature."
)


def for_wide_policy(config: Settings) -> str:
    ways = []
    if getattr(config, "initial_log_std", 0) > MAX_LOG_STD - _NEAR_BOUND:
        ways.append("lower initial_log_std")
    if _bonus(config) > 0:
        ways.append(f"lower {_bonus_field(config)}")
    if not ways:
        ways = [f"lower {rate_field(config)}", "check that the reward depends on the action"]
        # Clipped noise costs nothing where the best actions lie on the bounds.
        ways += ["set squash_actions=True"] * (not getattr(config, "squash_actions", True))
    return _sentence(ways)


def for_narrow_policy(config: Settings) -> str:
    if getattr(config, "initial_log_std", 0) < MIN_LOG_STD + _NEAR_BOUND:
        return "Raise initial_log_std."
    return _sentence([f"raise {_bonus_field(config)}", f"lower {rate_field(config)}"])


def for_brake(config: Settings) -> str:
    fields = rate_field(config) + " or epochs" * (config.epochs > 1)
    return _sentence([f"lower {fields}", "raise target_kl"])


def for_initial_kl(config: Settings) -> str:
    if hasattr(config, "network"):
        return "Look for randomness or batch statistics in network."
    if getattr(config, "dtype", "float32") != "float32":
        return "Sampling and learning may round differently; try dtype='float32'."
    return "Sampling and learning should agree, so please report this."


def rate_field(config: Settings) -> str:
    return "learning_rate" if config.optimizer is None else "the rate in optimizer"


def _bonus(config: Settings) -> float:
    term = config._terms().get("entropy")
    return abs(term.weight) if term else 0.0  # type: ignore[return-value]


def _bonus_field(config: Settings) -> str:
    replaced = "entropy" in config.loss_terms
    return "the entropy bonus in loss_terms" if replaced else "entropy_coef"


def _sentence(ways: list[str]) -> str:
    text = ", or ".join(ways)
    return f"{text[0].upper()}{text[1:]}."
