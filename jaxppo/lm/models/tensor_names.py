"""Where each of our parameters lies in a transformers checkpoint, for reading and writing."""

from typing import NamedTuple

import numpy as np

from jaxppo.lm.models.architecture import Architecture
from jaxppo.lm.models.families import FAMILIES


class StoredTensor(NamedTuple):
    module: str
    kind: str
    transposed: bool = False
    """Whether it is stored as [inputs, outputs], as in GPT-2; ours are the other way round."""
    share: np.ndarray | None = None
    """bool [outputs]: those that are meant, if the tensor joins several of our modules."""

    @property
    def name(self) -> str:
        return f"{self.module}.{self.kind}"

    def whole_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the stored tensor's shape, outputs first, given that of our parameter."""
        return shape if self.share is None else (len(self.share), *shape[1:])

    def own(self, whole: np.ndarray) -> np.ndarray:
        """Takes our parameter's outputs out of an array that has the outputs first."""
        return whole if self.share is None else whole[self.share]

    def spread(self, own: np.ndarray) -> np.ndarray:
        """Undoes `own`, with zeros for the other modules' outputs."""
        if self.share is None:
            return own
        whole = np.zeros(self.whole_shape(own.shape), own.dtype)
        whole[self.share] = own
        return whole


def stored_tensor(model: Architecture, path: tuple[str, ...]) -> StoredTensor:
    """Finds the tensor that holds the parameter at `path`."""
    family, kind = FAMILIES[model.family], "bias" if path[-1] == "bias" else "weight"
    if path[0] in family.heads:
        return StoredTensor(family.heads[path[0]], kind)
    names = family.tensors
    if path[0] != "layers":
        return StoredTensor(family.prefix + names[path[0]], kind)
    module = f"{family.prefix}{names['layers']}.{path[1]}.{names[path[-2]]}"
    transposed = family.transposed and path[-1] == "kernel"
    return StoredTensor(module, kind, transposed, _share(model, path[-2]))


def _share(model: Architecture, module: str) -> np.ndarray | None:
    family, keys = FAMILIES[model.family], model.kv_heads * model.head_size
    outputs = {"query": model.heads * model.head_size, "key": keys, "value": keys}
    outputs |= {"gate": model.mlp_width, "up": model.mlp_width}
    joined = [x for x in outputs if family.tensors.get(x) == family.tensors[module]]
    if len(joined) < 2:
        return None
    repeats = model.heads if family.joined_by_head else 1
    owners = np.repeat(joined, [outputs[x] // repeats for x in joined])
    return np.tile(owners == module, repeats)
