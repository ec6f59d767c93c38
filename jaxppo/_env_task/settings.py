"""The fields of a run on an env, and their checks."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

from gymnasium.vector import VectorEnv
from jax.sharding import Mesh

from jaxppo import losses
from jaxppo._config.fields import (
    NON_NEGATIVE,
    POSITIVE,
    disinherited,
    inherit,
    refuse_unused,
    set_aside,
    setting,
)
from jaxppo._config.ppo_settings import PPOSettings, check_split
from jaxppo._config.settings import Settings
from jaxppo._devices import processes, sharding
from jaxppo._env_task import saved
from jaxppo._env_task.agent import Agent
from jaxppo._env_task.evaluation import MAX_EPISODES
from jaxppo._env_task.imitation import Imitation
from jaxppo._utils.messages import shown
from jaxppo.envs import check_env, vec_env_in
from jaxppo.method import heads_of
from jaxppo.networks import (
    LOG_STD,
    MLP,
    DType,
    Head,
    Network,
    check_heads,
    from_table,
    has_memory,
    normalizer,
    refuse_unused_scaling,
)

_REFERENCE_WEIGHT = "imitation.kl_coef"
_DEFAULT_ENVS = 8
_MAX_ROLLOUT_STEPS = 1_000_000_000  # In one rollout. Each takes two keys, and int32 numbers those.
_MAX_SHUFFLED = 10_000_000_000  # All epochs' orders are drawn at once.


@dataclasses.dataclass(frozen=True, kw_only=True)
class EnvSettings(Settings[Agent], PPOSettings):
    env: str | Any = setting(
        dataclasses.MISSING,
        "An env's name, or module:function for your own. In Python also a function that makes "
        "one, a JAX env, a vector env, or an rsl_rl VecEnv.",
    )
    env_kwargs: Mapping[str, Any] = setting({}, "Arguments for making the env.", private=True)
    init_from: str | os.PathLike[str] | Agent | None = setting(  # type: ignore[assignment]
        None,
        "A folder whose latest weights and normalisers start this run. In Python also an agent.",
    )
    total_steps: int = setting(
        500_000,
        "The budget, rounded up to whole iterations. 0: imitation alone.",
        NON_NEGATIVE,
        free_on_resume=True,
    )
    num_envs: int | None = setting(
        None,
        "Parallel envs, over all devices. None: a vector env's own number, else 8.",
        POSITIVE,
        most=5_000_000,
    )
    rollout_steps: int = setting(
        128, "Steps in each env in each iteration.", POSITIVE, most=10_000_000
    )
    stagger_steps: int = setting(
        0,
        "Cut the first episodes at lengths spread up to this, so that envs do not end together.",
        NON_NEGATIVE,
        most=_MAX_ROLLOUT_STEPS,
    )
    workers: int | Literal["auto"] = setting(
        0,
        "Extra processes for envs that Python steps. auto: the number that should be fastest.",
        NON_NEGATIVE,
        most=4_096,
        free_on_resume=True,
    )
    async_rollouts: bool = setting(
        False,
        "Step Python's envs during the update, with the policy from before it.",
    )
    normalize_observations: bool = setting(
        True, "Standardise Box observations, except images, by running statistics."
    )
    observation_clip: float = setting(
        normalizer.MAX_STANDARD_DEVIATIONS,
        "Clip standardised observations to plus or minus this.",
        POSITIVE,
    )
    unnormalized_keys: tuple[str, ...] = setting(
        (), "Keys of a Dict observation that are not standardised."
    )
    normalize_rewards: bool = setting(
        True, "Divide rewards by the running root mean square of the discounted return."
    )

    network: Network = setting(
        MLP(), "A built-in network, or your own Flax module.", read=from_table
    )
    critic_network: Network | None = setting(
        None, "The critic's network. None: one like the actor's.", read=from_table
    )
    dtype: DType = setting(
        "float32", "The type of the trunk's products. Weights, heads and losses stay float32."
    )
    shared_trunk: bool = setting(False, "Let actor and critic share all but their last layer.")
    critic_only_keys: tuple[str, ...] = setting(
        (), "Keys of a Dict observation that the actor does not see."
    )
    agent_groups: Literal["auto", "spaces", "names", "each"] | Mapping[str, Sequence[Any]] = (
        setting(
            "auto",
            "Which of many agents share a policy: those with equal spaces, with names that differ "
            "only in a number, or none. auto: those with equal spaces share all but their output "
            "layers. In Python also a dict of lists of names. A resume must get the same groups.",
            free_on_resume=True,  # The groups that it gives are compared instead.
        )
    )
    central_critic: bool = setting(False, "Show many agents' critics the global state, as MAPPO.")
    initial_log_std: float | tuple[float, ...] = setting(
        0.0,
        "The initial log-std of Box actions, whose bounds count as -1 and 1, or one for each.",
        LOG_STD,
    )
    state_dependent_std: bool = setting(False, "Let the network output the log-std.")
    squash_actions: bool = setting(False, "Bound Box actions by tanh, not by clipping.")
    scale_actions: bool = setting(
        True, "Count a Box's bounds as -1 and 1. False: the network outputs the env's own units."
    )
    heads: Mapping[str, Head] = setting({}, "Extra outputs of the network, by name, for terms.")
    imitation: Imitation | None = setting(None, "Demonstrations to learn from before PPO starts.")

    eval_env: str | Any | None = setting(
        None, "The env for periodic evaluation. None: new copies of env.", free_on_resume=True
    )
    eval_episodes: int = setting(
        10, "Episodes in each evaluation.", POSITIVE, most=MAX_EPISODES, free_on_resume=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        inherit(self, saved.inherited_fields(self.init_from))
        refuse_unused_scaling(self)
        check_env(self.env)
        check_heads(self._heads)
        if not self.total_steps and not self.imitation:
            raise ValueError("total_steps is 0, but must be above 0 unless imitation is set.")
        if not self.total_steps:
            refuse_unused(self, "total_steps is 0", "async_rollouts")
        if not self.normalize_observations:  # Raw ones may need more digits than bfloat16 has.
            set_aside(self, "dtype")
        if self.eval_env is not None:
            check_env(self.eval_env, "eval_env")
        if self.eval_every is None:
            refuse_unused(self, "eval_every is None", "eval_env", "eval_episodes")
        if self.critic_network is not None:
            set_aside(self, "shared_trunk")
        if self.shared_trunk:
            refuse_unused(self, "with shared_trunk there is one network", "critic_network")
            refuse_unused(
                self, "with shared_trunk both see the same", "critic_only_keys", "central_critic"
            )
        for name, group in self.agent_groups.items() if isinstance(self.agent_groups, dict) else ():
            if not (isinstance(group, list | tuple) and group):
                raise ValueError(f"agent_groups[{name!r}] is {group!r}, but must list some agents.")
        if not (isinstance(self.env, str) or callable(self.env)):
            refuse_unused(self, "the env has been made already", "env_kwargs")
        if (batch := _batch_in(self.env)) is not None:
            self._check_vector_env(batch)
        self._check_sizes()

    def replace(self, **changes: Any) -> Self:
        """Returns a checked copy. What an agent has brought goes when `init_from` changes."""
        base = disinherited(self) if "init_from" in changes else self
        new = super(EnvSettings, base).replace(**changes)
        # A default that is asked for is the user's, as in a grid, whose labels would be false.
        for name in sorted(changes.keys() & new._displaced.keys()):
            raise ValueError(
                f"{name} is {shown(changes[name])}, but init_from's agent has "
                f"{shown(getattr(new, name))}. Leave {name} out."
            )
        return new

    def _check_vector_env(self, env: Any) -> None:
        if self.num_envs not in (None, env.num_envs) and not set_aside(self, "num_envs"):
            raise ValueError(
                f"num_envs is {self.num_envs}, but the vector env has {env.num_envs}. "
                "Leave num_envs out."
            )
        if self.eval_every and (self.eval_env is None or _batch_in(self.eval_env) is env):
            raise ValueError(
                "eval_every needs an eval_env of its own when env is a vector env, because "
                "evaluating would cut the training episodes short."
            )

    def _check_sizes(self) -> None:
        if self.workers != "auto" and self.workers > self._rows:
            raise ValueError(f"workers is {self.workers}, but there are only {self._rows} envs.")
        if self._rows * self.rollout_steps > _MAX_ROLLOUT_STEPS:
            raise ValueError(
                f"num_envs x rollout_steps is {self._rows:,} x {self.rollout_steps:,}, but the "
                f"limit for one rollout is {_MAX_ROLLOUT_STEPS:,} steps. The run's length is "
                "total_steps."
            )
        items, what = self._shuffled
        if self.epochs * items > _MAX_SHUFFLED:
            raise ValueError(
                f"epochs is {self.epochs:,}, over {items:,} {what}, but the limit for their "
                f"product is {_MAX_SHUFFLED:,}."
            )
        if self._rows * self.rollout_steps == 1 and self.normalize_advantages:
            raise ValueError(
                "A rollout of one step has no advantage left after normalize_advantages. "
                "Raise num_envs or rollout_steps."
            )
        check_split(self, *self._shuffled)

    @property
    def _rows(self) -> int:
        if (batch := _batch_in(self.env)) is not None:
            return int(batch.num_envs) * (self.num_processes or processes.count())
        return self.num_envs or _DEFAULT_ENVS

    @property
    def planned_iterations(self) -> int:
        if self.imitation and not self.total_steps:
            return self.imitation.epochs
        return -(-self.total_steps // (self._rows * self.rollout_steps))

    @property
    def _shuffled(self) -> tuple[int, str]:
        """How many items an epoch shuffles into minibatches, and what messages call them."""
        if has_memory(self):
            return self._rows, "rows (num_envs; a recurrent network learns from whole rows)"
        return self._rows * self.rollout_steps, "steps (num_envs x rollout_steps)"

    @property
    def _heads(self) -> dict[str, Head]:
        return heads_of(self.methods, self.heads)

    def _own_coefficients(self) -> dict[str, Any]:
        weight = self.imitation.kl_coef if self.imitation else 0
        return super()._own_coefficients() | ({_REFERENCE_WEIGHT: weight} if weight else {})

    def _terms(self) -> dict[str, losses.Term]:
        if not (self.imitation and self.imitation.kl_coef):
            return super()._terms()
        return {"reference": losses.reference_term(_REFERENCE_WEIGHT)} | super()._terms()


def _batch_in(env: Any) -> Any:
    """Returns the env if it has been made with its own `num_envs`, or else None."""
    return env if isinstance(env, VectorEnv) else vec_env_in(env)


def check_devices(config: EnvSettings, mesh: Mesh) -> None:
    """Refuses a rollout that cannot be split evenly across the devices."""
    sharding.check_rows("num_envs", config._rows, mesh)
    check_split(config, *config._shuffled, mesh.size)
