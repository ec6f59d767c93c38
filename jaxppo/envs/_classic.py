"""Gymnasium's classic control tasks in JAX, with its constants, spaces and time limits."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from jaxppo._config.fields import POSITIVE, Checked, setting
from jaxppo.envs._protocol import Step
from jaxppo.types import Array


class ClassicState(NamedTuple):
    physics: Array
    time: Array


def _start(key: Array, *half_widths: float) -> ClassicState:
    limit = np.array(half_widths, np.float32)
    physics = jax.random.uniform(key, limit.shape, jnp.float32, -limit, limit)
    return ClassicState(physics, jnp.zeros((), jnp.int32))


def _symmetric_box(*limits: float) -> spaces.Box:
    high = np.array(limits, np.float32)
    return spaces.Box(-high, high)


def _wrap(angle: Array) -> Array:
    return (angle + math.pi) % math.tau - math.pi


@dataclasses.dataclass(frozen=True)
class CartPole(Checked):
    """CartPole-v1: push a cart left or right to keep its pole up (Barto et al. 1983)."""

    max_steps: int = setting(500, "The time limit.", POSITIVE)

    _TRACK = 2.4
    _TILT = math.radians(12)
    observation_space = _symmetric_box(2 * _TRACK, np.inf, 2 * _TILT, np.inf)
    action_space = spaces.Discrete(2)

    def reset(self, key: Array) -> tuple[ClassicState, Array]:
        state = _start(key, 0.05, 0.05, 0.05, 0.05)
        return state, state.physics

    def step(self, state: ClassicState, action: Array, key: Array) -> Step:
        gravity, mass, pole_mass, half_pole, seconds = 9.8, 1.1, 0.1, 0.5, 0.02
        _, speed, tilt, spin = state.physics
        sin, cos = jnp.sin(tilt), jnp.cos(tilt)
        push = (jnp.where(action == 1, 10.0, -10.0) + pole_mass * half_pole * spin**2 * sin) / mass
        spin_up = (gravity * sin - cos * push) / (half_pole * (4 / 3 - pole_mass * cos**2 / mass))
        speed_up = push - pole_mass * half_pole * spin_up * cos / mass
        physics = state.physics + seconds * jnp.stack([speed, speed_up, spin, spin_up])
        fell = (jnp.abs(physics[0]) > self._TRACK) | (jnp.abs(physics[2]) > self._TILT)
        state = ClassicState(physics, state.time + 1)
        return Step(state, physics, 1.0, fell, state.time >= self.max_steps)


@dataclasses.dataclass(frozen=True)
class Pendulum(Checked):
    """Pendulum-v1: swing a pendulum upright with a weak motor, and hold it there."""

    max_steps: int = setting(200, "The time limit.", POSITIVE)

    observation_space = _symmetric_box(1, 1, 8)
    action_space = _symmetric_box(2)

    def reset(self, key: Array) -> tuple[ClassicState, Array]:
        state = _start(key, math.pi, 1)
        return state, self._observe(state)

    def step(self, state: ClassicState, action: Array, key: Array) -> Step:
        gravity, seconds = 10.0, 0.05
        angle, spin = state.physics
        torque = jnp.clip(action[0], -2, 2)
        cost = _wrap(angle) ** 2 + 0.1 * spin**2 + 0.001 * torque**2
        spin = jnp.clip(spin + seconds * (1.5 * gravity * jnp.sin(angle) + 3 * torque), -8, 8)
        state = ClassicState(jnp.stack([angle + seconds * spin, spin]), state.time + 1)
        return Step(state, self._observe(state), -cost, False, state.time >= self.max_steps)

    def _observe(self, state: ClassicState) -> Array:
        angle, spin = state.physics
        return jnp.stack([jnp.cos(angle), jnp.sin(angle), spin])


@dataclasses.dataclass(frozen=True)
class Acrobot(Checked):
    """Acrobot-v1: swing a two-link chain above a line by its middle joint (Sutton 1996)."""

    max_steps: int = setting(500, "The time limit.", POSITIVE)

    observation_space = _symmetric_box(1, 1, 1, 1, 4 * math.pi, 9 * math.pi)
    action_space = spaces.Discrete(3)

    def reset(self, key: Array) -> tuple[ClassicState, Array]:
        state = _start(key, 0.1, 0.1, 0.1, 0.1)
        return state, self._observe(state)

    def step(self, state: ClassicState, action: Array, key: Array) -> Step:
        seconds, torque = 0.2, action - 1.0
        # One step of fourth-order Runge-Kutta.
        slopes = [self._slope(state.physics, torque)]
        for reach in (0.5, 0.5, 1.0):
            slopes.append(self._slope(state.physics + reach * seconds * slopes[-1], torque))
        moved = state.physics + seconds / 6 * (slopes[0] + 2 * (slopes[1] + slopes[2]) + slopes[3])
        fastest = self.observation_space.high[4:]
        angles, spins = _wrap(moved[:2]), jnp.clip(moved[2:], -fastest, fastest)
        reached = -jnp.cos(angles[0]) - jnp.cos(angles.sum()) > 1
        state = ClassicState(jnp.concatenate([angles, spins]), state.time + 1)
        out_of_time = state.time >= self.max_steps
        return Step(state, self._observe(state), reached - 1.0, reached, out_of_time)

    def _slope(self, physics: Array, torque: Array) -> Array:
        """The equations of motion, for links of unit mass, length and moment of inertia."""
        gravity = 9.8
        shoulder, elbow, shoulder_spin, elbow_spin = physics
        sin, cos = jnp.sin(elbow), jnp.cos(elbow)
        inertia, coupling, elbow_inertia = 3.5 + cos, 1.25 + cos / 2, 1.25
        outer_weight = gravity / 2 * jnp.sin(shoulder + elbow)
        shoulder_load = (
            1.5 * gravity * jnp.sin(shoulder)
            + outer_weight
            - sin * elbow_spin * (elbow_spin / 2 + shoulder_spin)
        )
        elbow_load = outer_weight + sin * shoulder_spin**2 / 2
        elbow_rate = (torque + coupling / inertia * shoulder_load - elbow_load) / (
            elbow_inertia - coupling**2 / inertia
        )
        shoulder_rate = -(coupling * elbow_rate + shoulder_load) / inertia
        return jnp.stack([shoulder_spin, elbow_spin, shoulder_rate, elbow_rate])

    def _observe(self, state: ClassicState) -> Array:
        angles, spins = state.physics[:2], state.physics[2:]
        return jnp.concatenate([jnp.stack([jnp.cos(angles), jnp.sin(angles)], -1).ravel(), spins])
