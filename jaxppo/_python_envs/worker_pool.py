"""A batch of envs that is shared among worker processes, and this one if a core is free for it."""

import contextlib
import copy
import itertools
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any

import cloudpickle
import numpy as np

from jaxppo._python_envs import infos, mailbox, reaper, spaces, worker, worker_count
from jaxppo._python_envs.batch import EnvGroup, PolicyInput, PythonEnvs, half_rows
from jaxppo._python_envs.episodes import Outcome
from jaxppo._python_envs.faults import MISSING_MASK, EnvFault
from jaxppo._python_envs.generators import OwnGenerators, script_seed, seed_globals
from jaxppo._python_envs.making import local_envs
from jaxppo._python_envs.multi_agent import AgentGrouping

# JAX and TensorFlow each claim most of a card on first use. CUDA_VISIBLE_DEVICES stays as it is,
# because envs that render with EGL choose their card by it.
_OFF_THE_ACCELERATOR = {
    "JAX_PLATFORMS": "cpu",
    "JAX_PLATFORM_NAME": "cpu",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # For an env that sets JAX's platform itself.
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
}
_SECONDS_TO_CLOSE = 3


class _Worker:
    def __init__(self) -> None:
        self.mailbox = mailbox.Mailbox(mailbox.new_file())
        environment = os.environ | _OFF_THE_ACCELERATOR
        environment["PYTHONPATH"] = os.pathsep.join(p or "." for p in sys.path)
        self.process: Any = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {worker.__name__} import main; main()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
            pass_fds=[] if self.mailbox.file is None else [self.mailbox.file],
            # Its group then holds all that its envs start, and a terminal's Ctrl-C misses them.
            start_new_session=True,
        )
        self._stay_awake = worker.waiter(self.process.stdout)
        self._attributes: dict[str, Any] | None = None

    def attributes(self) -> dict[str, Any]:
        """Waits until the worker has made its envs, and returns what describes them."""
        if self._attributes is None:
            self._attributes = self.receive()
        return self._attributes

    def send(self, request: Any) -> None:
        self.attributes()  # Or both sides could fill their pipes, and wait for each other.
        self.write(request)

    def write(self, request: Any) -> None:
        with contextlib.suppress(BrokenPipeError):  # `receive` says why.
            worker.send(self.process.stdin, request)

    def receive(self) -> Any:
        self._stay_awake()
        try:
            reply = pickle.load(self.process.stdout)
        except (EOFError, pickle.UnpicklingError):
            code = self.process.wait()
            raise RuntimeError(f"An env worker died with exit code {code}.") from None
        if isinstance(reply, Exception):
            raise reply
        return reply


class WorkerPool(PythonEnvs):
    """Steps envs in parallel. This process's come last, so that a worker's error comes first."""

    _batch = 0
    """Which of `worker.batches_of` each share this is."""

    def __init__(
        self,
        make: Callable[[], Any],
        count: int,
        workers: int,
        grouping: AgentGrouping = AgentGrouping(),
    ) -> None:
        try:
            pickled_make = cloudpickle.dumps(make)
        except (TypeError, pickle.PicklingError) as error:
            raise ValueError(f"The env cannot go to workers ({error}); use workers=0.") from error
        self._has_own_share = workers < min(count, worker_count.cores())
        sizes = [len(x) for x in np.array_split(range(count), workers + self._has_own_share)]
        firsts, seed = [0, *itertools.accumulate(sizes)], script_seed()
        self._own: Any = None
        self._generators, self._workers = OwnGenerators(), list[_Worker]()
        self._reaping = contextlib.ExitStack()

        def make_own() -> dict[str, Any]:
            seed_globals([seed, firsts[-2]])
            self._own = local_envs(make, sizes[-1], grouping)
            return worker.attributes(self._own)

        try:
            self._workers.extend(_Worker() for _ in range(workers))
            self._reaping.enter_context(reaper.watching([x.process.pid for x in self._workers]))
            for x, size, first in zip(self._workers, sizes, firsts, strict=False):
                x.write((pickled_make, size, grouping, [seed, first], x.mailbox.file))
            # With envs of its own to describe, this process compiles while the workers start.
            if self._has_own_share:
                vars(self).update(self._do_own(make_own, _Worker.attributes))
            else:
                vars(self).update(self._workers[0].attributes())
        except BaseException:
            self.close()
            raise
        self._share_out([size * self.num_agents for size in sizes])
        self._leaf_count = len(list(spaces.leaves(self.observation_space)))
        self.description = f"{self.library}, in {workers} worker process{'es' * (workers > 1)}"
        self.description += " and this one" * self._has_own_share

    def reset(self, seeds: Sequence[int]) -> PolicyInput:
        shares = [list(seeds[rows]) for rows in self._rows]
        requests = [("reset", self._batch, x) for x in shares]
        replies = self._ask(requests, lambda: worker.reset(self._own, shares[-1]))
        views, unknown_keys, absent = zip(*replies, strict=True)
        if len({view.action_mask is None for view in views}) > 1:
            raise EnvFault(MISSING_MASK)
        space, self.unknown_keys = self.observation_space, unknown_keys[0]
        self.resetting = absent[0] is not False and np.concatenate(absent)
        observation = _joined([spaces.flat(space, view.observation) for view in views])
        masks = [[view.action_mask] for view in views if view.action_mask is not None]
        return PolicyInput(spaces.nested(space, observation), _joined(masks)[0] if masks else None)

    def step(self, actions: Any) -> tuple[PolicyInput, Outcome]:
        parts = spaces.flat(self.action_space, actions)
        shares = [[x[rows] for x in parts] for rows in self._rows]
        replies = self._ask(
            [
                ("step", self._batch, x.mailbox.put(share))
                for x, share in zip(self._workers, shares, strict=False)
            ],
            lambda: worker.step(self._own, shares[-1]),
        )
        for index, sender in enumerate(self._workers):
            note, rest = replies[index]
            replies[index] = sender.mailbox.take(note), rest
        return self._whole_step(replies)

    def halves(self) -> list[EnvGroup] | None:
        """Each has half of every share, so that it keeps all processes busy."""
        agents, halves = self.num_agents, []
        if min(self._sizes) < 2 * agents:
            return None
        shares = [
            [rows.start + x for x in half_rows(size // agents, agents)]
            for rows, size in zip(self._rows, self._sizes, strict=True)
        ]
        for batch, parts in enumerate(zip(*shares, strict=True), 1):
            half = copy.copy(self)
            half._batch, half._own = batch, self._own and worker.batches_of(self._own)[batch]
            half._share_out([len(rows) for rows in parts])
            halves.append(EnvGroup(half, np.concatenate(parts)))
        return halves

    def close(self) -> None:
        workers, self._workers = self._workers, []
        with self._reaping as stack:
            if self._own is not None:
                stack.callback(self._own.close)
            for x in workers:
                stack.callback(x.process.wait)
                stack.callback(x.process.kill)
                x.write(("close", 0, None))  # A fork of this process may hold the pipe open.
                with contextlib.suppress(BrokenPipeError):
                    x.process.stdin.close()
                x.process.stdout.close()
                x.mailbox.close()
            for x in workers:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    x.process.wait(_SECONDS_TO_CLOSE)

    def stepping(self) -> OwnGenerators:
        return self._generators

    def gather_info(self, names: Collection[str] | None) -> None:
        self._call_all("gather_info", names)

    def stagger(self, lengths: Sequence[int]) -> None:
        self._call_shares("stagger", [(lengths[rows], ()) for rows in self._rows], {})

    def get(self, name: str) -> list[Any]:
        return self._call_all("get", name)

    def set(self, name: str, value: Any) -> None:
        self._call_all("set", name, value)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        return self._call_all("call", name, *args, **kwargs)

    def call_with_envs(
        self, function: Callable[[Any, Any], Any], values: Sequence[Any]
    ) -> list[Any]:
        return self._call_shares(
            "call_with_envs", [(function, [values[x]]) for x in self._rows], {}
        )

    def _share_out(self, sizes: list[int]) -> None:
        """Gives each process so many rows."""
        self.count, self._sizes = sum(sizes), sizes
        self._rows = [slice(*x) for x in itertools.pairwise([0, *itertools.accumulate(sizes)])]

    def _whole_step(self, replies: Sequence[Any]) -> tuple[PolicyInput, Outcome]:
        """Joins what `worker.step` gave for each share."""
        shares, rests = zip(*replies, strict=True)
        masked, absent, share_endings, share_infos = zip(*rests, strict=True)
        if len(set(masked)) > 1:
            raise EnvFault(MISSING_MASK)
        space, shown = self.observation_space, slice(4, 4 + self._leaf_count)
        always = shown.stop + masked[0] + absent[0]
        arrays = _joined([x[:always] for x in shares])
        observation = true_next = spaces.nested(space, arrays[shown])
        if any(len(x) > always for x in shares):
            true_next = spaces.nested(space, _joined([x[always:] or x[shown] for x in shares]))
        self.resetting = absent[0] and arrays[-1]
        endings = {
            rows.start + row: ending
            for rows, own in zip(self._rows, share_endings, strict=True)
            for row, ending in own.items()
        }
        info = infos.joined(share_infos, self._sizes) if any(share_infos) else {}
        view = PolicyInput(observation, arrays[shown.stop] if masked[0] else None)
        return view, Outcome._make([true_next, *arrays[:4], endings, info])

    def _call_all(self, method: str, name: Any, /, *args: Any, **kwargs: Any) -> list[Any]:
        return self._call_shares(method, [(name, args)] * len(self._rows), kwargs)

    def _call_shares(self, method: str, shares: Sequence[Any], kwargs: Any) -> list[Any]:
        """Calls a method on each share. Messages are bytes, so an unreadable one jams no pipe."""
        name, args = shares[-1]
        try:
            requests = [cloudpickle.dumps((method, *x, kwargs)) for x in shares]
        except Exception as error:
            raise TypeError(f"What {name!r} is given cannot go to workers: {error}") from error

        def own() -> Any:
            try:
                return getattr(self._own, method)(name, *args, **kwargs)
            except Exception as error:
                return error

        results: list[Any] = []
        for reply in self._ask([("call", self._batch, request) for request in requests], own):
            result = pickle.loads(reply) if isinstance(reply, bytes) else reply
            if isinstance(result, Exception):
                raise result
            results += result or []
        return results

    def _ask(self, requests: Sequence[Any], own: Callable[[], Any]) -> list[Any]:
        """Returns each share's reply. `own` does this process's share while the workers work."""
        for x, request in zip(self._workers, requests, strict=False):
            x.send(request)
        last = [self._do_own(own, _Worker.receive)] if self._has_own_share else []
        return [x.receive() for x in self._workers] + last

    def _do_own(self, own: Callable[[], Any], wait: Callable[[_Worker], Any]) -> Any:
        try:
            with self._generators:
                return own()
        except (Exception, SystemExit) as error:
            for x in self._workers:
                wait(x)
            raise worker.failure(error) from None


def _joined(shares: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
    try:
        return [np.concatenate(parts) for parts in zip(*shares, strict=True)]
    except ValueError:
        each = (sorted({x.shape[1:] for x in parts}) for parts in zip(*shares, strict=True))
        shapes = max(each, key=len)
        raise EnvFault(f"observations or masks have the shapes {shapes}; give one shape.") from None
