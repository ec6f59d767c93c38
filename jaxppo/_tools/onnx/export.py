"""Exports an agent's deterministic policy, from raw observations to actions, as an ONNX file."""

import copy
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from gymnasium.spaces import Box, Dict, MultiBinary

from jaxppo import __version__
from jaxppo._backends import backend
from jaxppo._env_task import Agent, Team, acting_inputs
from jaxppo._python_envs import MASK_KEY, spaces
from jaxppo._tools.onnx.graph import OPSET, Graph
from jaxppo._tools.onnx.memory import FlatMemory
from jaxppo._utils import files
from jaxppo._utils.messages import require
from jaxppo.networks import in_float32
from jaxppo.types import Tree

_PRODUCER = "jaxppo"
_IR_VERSION = 8  # The oldest that has the operator set, for older runtimes.


def export_onnx(agent: Agent, path: str | os.PathLike[str]) -> Path:
    """Writes a graph from a batch of raw `observation` to the likeliest `action`.

    docs/export.md names the other inputs and outputs. It replaces only a file that it wrote.
    The graph computes in float32, whatever the run's `dtype`.
    """
    if not isinstance(agent, Agent):
        raise TypeError(
            f"export_onnx takes the Agent of an env, not a {type(agent).__name__}. Use "
            "result.agent or jaxppo.load(run_dir); a language model has save_pretrained."
        )
    if isinstance(agent, Team):
        if len(agent.groups) > 1:
            raise ValueError(
                f"The team has a policy for each of {', '.join(agent.groups)}. Export one at a "
                "time: team[name], or --group NAME."
            )
        agent = agent[next(iter(agent.groups))]
    if agent.policy.settings["dtype"] != "float32":  # Few runtimes compute in bfloat16.
        agent = copy.copy(agent)
        agent._policy = in_float32(agent.policy)
    path = files.local_path(path, "path")
    _check_replaceable(path)
    files.check_writable(path.parent)
    files.replace(path, _model(agent).SerializeToString())
    return path


def _check_replaceable(path: Path) -> None:
    if path.suffix.lower() != ".onnx" or path.is_dir():
        raise ValueError(f"{path} must be a file whose name ends in .onnx.")
    if os.path.lexists(path):
        model = require("onnx", "onnx").ModelProto()
        try:
            model.ParseFromString(path.read_bytes())
        except Exception:  # protobuf's own error, or that of a broken link.
            model.Clear()
        if model.producer_name != _PRODUCER:
            raise FileExistsError(f"{path} exists, and jaxppo did not write it. Choose another.")


def _model(agent: Agent) -> Any:
    space, masked = acting_inputs(agent)
    inputs, outputs = _tensors("observation", space), _tensors("action", agent.action_space)
    count = len(inputs)
    if masked:
        inputs[MASK_KEY] = np.dtype(bool), (spaces.mask_size(agent.action_space),)
    graph = Graph(
        *next((name, math.prod(shape)) for name, (_, shape) in inputs.items() if all(shape))
    )
    dtypes = [*map(spaces.storage_dtype, spaces.leaves(space)), *[np.dtype(bool)] * masked]
    shapes = [
        jax.ShapeDtypeStruct((graph.batch, *shape), dtype)
        for dtype, (_, shape) in zip(dtypes, inputs.values(), strict=True)
    ]

    def step(memory: Tree, *arrays: Any) -> tuple[Tree, Tree]:
        observation, mask = spaces.nested(space, arrays[:count]), arrays[count] if masked else None
        return agent.apply(agent.params, observation, memory, action_mask=mask)

    def act(*arrays: Any) -> list[Any]:
        action, memory = step(flat.unpack(arrays[-1]) if flat.size else None, *arrays)
        return [
            *spaces.flat(agent.action_space, action),
            *([flat.pack(memory)] if flat.size else []),
        ]

    with backend.as_accelerator():  # The CPU's layers are written for XLA alone.
        flat = FlatMemory(agent.policy.blank_memory, step, shapes)
        if flat.size:
            inputs["memory"] = outputs["next_memory"] = np.dtype(np.float32), (flat.size,)
            shapes.append(jax.ShapeDtypeStruct((graph.batch, flat.size), np.float32))
        given = [graph.cast(name, x.dtype) for name, x in zip(inputs, shapes, strict=True)]
        results = graph.trace(act, shapes, *given)
    for result, (name, (dtype, _)) in zip(results, outputs.items(), strict=True):
        graph.cast(result, dtype, name)
    graph.prune(list(outputs))
    return _assemble(graph, inputs, outputs, agent)


def _assemble(graph: Graph, inputs: Mapping, outputs: Mapping, agent: Agent) -> Any:
    helper = graph.onnx.helper

    def declared(tensors: Mapping[str, Any]) -> list[Any]:
        return [
            helper.make_tensor_value_info(name, graph.type_of(dtype), ["batch", *shape])
            for name, (dtype, shape) in tensors.items()
        ]

    model = helper.make_model(
        helper.make_graph(
            graph.nodes, "policy", declared(inputs), declared(outputs), graph.constants
        ),
        producer_name=_PRODUCER,
        producer_version=__version__,
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=_IR_VERSION,
    )
    names = "observation_space", "action_space"
    helper.set_model_props(model, {x: json.dumps(spaces.to_json(getattr(agent, x))) for x in names})
    graph.onnx.checker.check_model(model, full_check=True)
    return model


def _tensors(name: str, space: Any) -> dict[str, tuple[np.dtype, tuple[int, ...]]]:
    """Returns each leaf's tensor name, dtype and shape, in the space's order."""
    if not spaces.is_nested(space):
        is_float = isinstance(space, Box) and space.dtype.kind == "f"
        own = np.int8 if isinstance(space, MultiBinary) else space.dtype
        return {name: (np.dtype(np.float32 if is_float else own), space.shape)}
    parts = space.items() if isinstance(space, Dict) else enumerate(space)
    each = [_tensors(f"{name}.{key}", part) for key, part in parts]
    tensors = {name: tensor for part in each for name, tensor in part.items()}
    if len(tensors) < sum(map(len, each)):
        raise ValueError(
            f"Two parts of the {name} have one name, once their keys are joined by dots."
        )
    return tensors
