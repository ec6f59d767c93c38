"""Turns whatever a user gave as `env` into a JAX env or a batch of Python envs."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, TypeAlias

import gymnasium
from gymnasium.vector import VectorEnv

from jaxppo._devices import shared_card
from jaxppo._python_envs import (
    AgentGrouping,
    CheckedEnvs,
    ObservationValidator,
    PythonEnvs,
    VectorEnvs,
    api_checks,
    is_one_env,
    local_envs,
    spaces,
    worker_count,
    worker_pool,
)
from jaxppo._store import declarations
from jaxppo._utils.cache_scope import uncached
from jaxppo._utils.messages import Once, shown
from jaxppo.envs import _brax, _craftax, _envpool, _gymnax, _jaxmarl, _pgx, _rsl_rl
from jaxppo.envs._names import BUILT_IN, by_name, with_kwargs
from jaxppo.envs._protocol import Env

EnvLike: TypeAlias = str | Env | Callable[..., Any] | VectorEnv | _rsl_rl.RslRl

_ADAPTERS = _brax.Brax, _gymnax.Gymnax, _craftax.Craftax, _pgx.Pgx, _jaxmarl.JaxMARL, _rsl_rl.RslRl
# Env comes last: testing for it reads the spaces, which in an adapter can take seconds or fail.
_READY = PythonEnvs, VectorEnv, *_ADAPTERS, Env
_MOST_PYTHON_ENVS = 200_000


def check_env(env: Any, field: str = "env") -> None:
    """Refuses what cannot be an env, without making one."""
    if _rsl_rl.vec_env_in(env) is not None:
        return shared_card.allocate_on_demand()
    shared_card.expect_simulator()
    if isinstance(env, str | VectorEnv):
        return
    _rsl_rl.refuse_unwrapped(env)
    if isinstance(env, gymnasium.Env):
        raise ValueError(
            f"{field} is a single Gymnasium env, but several are needed. Pass its name, a vector "
            "env, or a function that makes one, such as lambda: gymnasium.make(...)."
        )
    if other := api_checks.other_api(env):
        raise ValueError(f"{field} is {other}.")
    if _steps_itself(env):
        raise ValueError(
            f"{field} is a {type(env).__name__}, whose step takes only an action. Derive it from "
            "gymnasium.Env and pass its class, or write it as a JAX env, with reset(key) and "
            "step(state, action, key)."
        )
    if not (isinstance(_adapted(env), _READY) or callable(env)):
        raise ValueError(
            f"{field} is {shown(env)}. Use a name, a function that makes an env, a Gymnasium "
            "vector env, an rsl_rl VecEnv, a gymnax or Brax-style env, or a JAX env with reset, "
            "step, observation_space and action_space."
        )


@contextlib.contextmanager
def open_env(
    env: EnvLike,
    count: int,
    workers: int | Literal["auto"] = 0,
    once: Once | None = None,
    *,
    kwargs: Mapping[str, Any] = {},
    grouping: AgentGrouping = AgentGrouping(),
    steps: int = 0,
) -> Iterator[Env | PythonEnvs]:
    """Opens `count` copies of a Python env, unless it is already a batch, or one JAX env.

    What a Python env gives is checked, and `once` gives the warnings. Automatic workers must pay
    within `steps` steps of each env.
    """
    check_env(env)
    source = by_name(env, count, kwargs) if isinstance(env, str) else with_kwargs(env, kwargs)
    check_env(source)
    with contextlib.ExitStack() as resources:
        source, asks_for_workers, made = _adapted(source), workers not in (0, "auto"), list[Any]()
        if isinstance(source, type) or not isinstance(source, _READY):
            made = [] if asks_for_workers else [uncached(source)()]
            if made and _rsl_rl.vec_env_in(made[0]) is not None:
                source = _adapted(made[0])
                resources.callback(getattr(source.env, "close", lambda: None))
            elif made and not is_one_env(made[0]) and _is_ready(made[0]):
                source = _adapted(made[0])
                if isinstance(source, VectorEnv):
                    resources.callback(source.close)
            else:
                _check_count(count)
                _rsl_rl.refuse_unwrapped(made and made[0])
                if workers == "auto":
                    with contextlib.closing(local_envs(source, 1, grouping, made.pop())) as probe:
                        workers = uncached(worker_count.measured)(source, probe, count, steps)
                if workers:
                    source = worker_pool.WorkerPool(source, count, workers, grouping)
                else:
                    source = uncached(local_envs)(source, count, grouping, *made)
        elif asks_for_workers:
            raise ValueError(
                f"workers is {workers}, but {env_name(env)} does not run in workers. They are for "
                "a Gymnasium env given by function or by name, such as 'gymnasium:CartPole-v1'."
            )
        if isinstance(source, _envpool.NamedPool):
            _check_count(count)
        elif isinstance(source, VectorEnv):
            source = VectorEnvs(source)
        elif isinstance(source, _jaxmarl.JaxMARL):
            source = _jaxmarl.JaxMARL(source.env, grouping)
        if isinstance(source, _rsl_rl.RslRl):
            shared_card.allocate_on_demand()
            simulator = _rsl_rl.RslRlEnvs(source, env if isinstance(env, str) else env_name(source))
            simulator.declared = declarations.entries_of("env.made", source) if made else {}
            yield simulator
        elif isinstance(source, PythonEnvs):
            resources.callback(source.close)
            yield CheckedEnvs(source, env if isinstance(env, str) else source.name, once or Once())
        else:
            spaces.check_supported(source.observation_space, source.action_space)
            yield source


def _check_count(count: int) -> None:
    if count > _MOST_PYTHON_ENVS:
        raise ValueError(
            f"num_envs is {count:,}, but the limit for envs that Python steps is "
            f"{_MOST_PYTHON_ENVS:,} in a process. Lower it, or use a JAX env."
        )


def _is_ready(env: Any) -> bool:
    """Says whether a function has made a JAX env or a batch."""
    is_foreign = isinstance(env, type) or api_checks.other_api(env) or _steps_itself(env)
    return not is_foreign and isinstance(_adapted(env), _READY)


def env_name(env: EnvLike) -> str:
    if isinstance(env, str):
        return env
    env = _adapted(env) if isinstance(env, tuple) else env
    named = env.env if isinstance(env, _ADAPTERS) else env
    return getattr(named, "__name__", type(named).__name__)


def validator_for(env: EnvLike, opened: Env | PythonEnvs, once: Once) -> ObservationValidator:
    """Returns the validator of an open env, which also reports what compiled programs find."""
    if isinstance(opened, CheckedEnvs):
        return opened.validator
    return ObservationValidator(opened.observation_space, env_name(env), once)


def describe(env: EnvLike, opened: Env | PythonEnvs) -> str:
    """Says which env this is and what runs it."""
    if isinstance(opened, PythonEnvs):
        return f"{opened.name} ({opened.description})"
    built_in = isinstance(opened, tuple(map(type, BUILT_IN.values())))
    opponent = opened._opponent_text if isinstance(opened, _pgx.Pgx) else ""
    return f"{env_name(env)} ({'built-in ' * built_in}JAX env, compiled{opponent})"


def _steps_itself(env: Any) -> bool:
    """Says whether an object keeps its own state as a Gymnasium env does, without being one."""
    if callable(env) or _envpool.is_pool(env) or isinstance(env, PythonEnvs | VectorEnv):
        return False
    try:
        step = inspect.signature(env.step)
        step.bind("action")
    except (AttributeError, TypeError, ValueError):
        return False
    with contextlib.suppress(TypeError):
        step.bind("state", "action")
        return False
    return True


def _adapted(env: Any) -> Any:
    """Wraps an env object of another library, which it knows without importing that library."""
    if _rsl_rl.is_vec_env(env):
        return _rsl_rl.RslRl(env)
    if _envpool.is_pool(env):
        return _envpool.Pool(env)
    if isinstance(env, tuple) and len(env) == 2 and _gymnax.is_gymnax(env[0]):
        return _gymnax.Gymnax(*env)
    if isinstance(env, (type, *_ADAPTERS)) or isinstance(
        getattr(env, "action_space", None), gymnasium.Space
    ):
        return env
    if _craftax.is_craftax(env):
        return _craftax.Craftax(env, env.default_params)
    if _jaxmarl.is_jaxmarl(env):
        return _jaxmarl.JaxMARL(env)
    if _pgx.is_pgx(env):
        return _pgx.Pgx(env)
    if _gymnax.is_gymnax(env):
        return _gymnax.Gymnax(env)
    return _brax.Brax(env) if _brax.is_brax(env) else env
