"""Lets a callback get, set and call the attributes of a run's envs."""

import copy
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxppo._python_envs import PythonEnvs
from jaxppo._update.named_coefficients import OF_ENV
from jaxppo.envs import (
    Env,
    attribute_of,
    reset_batch,
    restart_batch,
    restarts,
    step_batch,
    with_attributes,
)


class PythonEnvAccess:
    def __init__(self, envs: PythonEnvs) -> None:
        self._envs, self._modified = envs, False

    def get(self, name: str, coefficients: Mapping[str, Any]) -> list[Any]:
        self._envs.check_alive()
        return self._envs.get(name)

    def set(self, name: str, value: Any) -> Mapping[str, Any]:
        self._envs.check_alive()
        self._envs.set(name, value)
        self._modified = True
        return {}

    def call(self, name: str, /, *arguments: Any, **keywords: Any) -> list[Any]:
        self._envs.check_alive()
        self._modified = True
        return self._envs.call(name, *arguments, **keywords)

    def check_unchanged(self) -> None:
        if self._modified:
            raise ValueError(
                "A callback of an earlier run has changed this task's envs, and the next run would "
                "start from those changes. Build the task again for each run."
            )


class JaxEnvAccess:
    """Turns each attribute that is set into a coefficient, so its next change compiles nothing."""

    def __init__(self, env: Env) -> None:
        self._env, self._checked = env, set[Any]()

    def get(self, name: str, coefficients: Mapping[str, Any]) -> list[Any]:
        if OF_ENV + name not in coefficients:
            return [attribute_of(self._env, name)]
        value = np.asarray(coefficients[OF_ENV + name])
        return [value if value.ndim else value.item()]

    def set(self, name: str, value: Any) -> Mapping[str, Any]:
        old, new = np.asarray(attribute_of(self._env, name)), np.asarray(value)
        if old.dtype.kind not in "biuf" or new.dtype.kind not in "biuf" or old.shape != new.shape:
            raise ValueError(
                f"A JAX env takes only numbers, in the shape that the attribute has. Its {name} is "
                f"{old.dtype}{list(old.shape)}, and cannot become {new.dtype}{list(new.shape)}."
            )
        # A whole number stays one, so that it can still be an index.
        whole = old.dtype.kind != "f" and np.array_equal(new.astype(old.dtype), new)
        new = new.astype(jax.dtypes.canonicalize_dtype(old.dtype) if whole else np.float32)
        if not np.array_equal(new, value) and (whole or not np.isfinite(new).all()):
            raise ValueError(
                f"The env's {name} cannot become {value!r:.100}, which is no {new.dtype}."
            )
        if (name, new.dtype) not in self._checked:
            self._check_traceable(name, new)
            self._checked.add((name, new.dtype))
        return {OF_ENV + name: new}

    def call(self, name: str, /, *arguments: Any, **keywords: Any) -> list[Any]:
        raise ValueError(
            f"A JAX env is pure, so calling its {name!r} would change nothing. Use envs.set."
        )

    def check_unchanged(self) -> None:
        """Does nothing: what is set lives in a run's state, not in the env."""

    def _check_traceable(self, name: str, value: np.ndarray) -> None:
        """Traces the env before the change is saved: a run that cannot compile cannot resume."""
        space = self._env.action_space
        action = jax.tree.map(lambda x: np.asarray(x)[None], copy.deepcopy(space).sample())

        def play(value: Any) -> Any:
            env, keys = with_attributes(self._env, {name: value}), jax.random.key(0)[None]
            envs, ended = reset_batch(env, keys), jnp.ones(1, bool)
            step = step_batch(env, envs[0], jax.tree.map(jnp.asarray, action), keys)
            return step, restart_batch(env, envs, ended, keys) if restarts(env) else None

        try:
            program = jax.make_jaxpr(play)(value).jaxpr
        except (TypeError, IndexError, ValueError) as error:
            raise ValueError(
                f"The env's {name} cannot change in a compiled run, because the env uses it for a "
                f"shape, an `if` or NumPy. Use jnp.where for `if`. ({str(error).splitlines()[0]})"
            ) from error
        used = [x for step in program.eqns for x in step.invars] + program.outvars
        if not any(x is program.invars[0] for x in used):
            raise ValueError(
                f"Neither reset nor step reads the env's {name}, so setting it would change "
                "nothing. If the env derives other attributes from it, set those."
            )
