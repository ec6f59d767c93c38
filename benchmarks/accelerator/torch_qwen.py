"""Qwen2 in plain PyTorch, for rows without padding, with a cache that a CUDA graph can use.

transformers' `generate` spends most of its time in Python, and would be too easy to beat.
"""

import torch
from safetensors.torch import load_file
from torch.nn import functional


def load(folder, shape, device):
    """Returns float32 weights. Products that share an input are joined into one."""
    stored = {
        name: x.to(device).float() for name, x in load_file(folder / "model.safetensors").items()
    }
    weights = {
        "embedding": stored["model.embed_tokens.weight"],
        "norm": stored["model.norm.weight"],
    }
    for index in range(shape.layers):
        parts = {
            "attention_norm": ["input_layernorm.weight"],
            "qkv": [f"self_attn.{x}_proj.weight" for x in "qkv"],
            "qkv_bias": [f"self_attn.{x}_proj.bias" for x in "qkv"],
            "mix": ["self_attn.o_proj.weight"],
            "mlp_norm": ["post_attention_layernorm.weight"],
            "gate_up": ["mlp.gate_proj.weight", "mlp.up_proj.weight"],
            "down": ["mlp.down_proj.weight"],
        }
        for name, sources in parts.items():
            joined = [stored[f"model.layers.{index}.{source}"] for source in sources]
            weights[f"{index}/{name}"] = torch.cat(joined)
    return weights


def cast(weights, dtype):
    """Norms stay float32, as does the residual stream."""
    return {name: x if name.endswith("norm") else x.to(dtype) for name, x in weights.items()}


class Qwen:
    def __init__(self, shape, length, device, compiler=lambda f: f):
        self.shape, self._layer = shape, compiler(self._layer)
        self.slots = torch.arange(length, device=device)
        half = shape.head_size // 2
        angles = self.slots[:, None] * shape.rope_theta ** (
            -torch.arange(half, device=device) / half
        )
        self._cos = torch.cat([angles.cos(), angles.cos()], -1)
        self._sin = torch.cat([-angles.sin(), angles.sin()], -1)

    def empty_cache(self, rows, dtype):
        size = rows, self.shape.kv_heads, len(self.slots), self.shape.head_size
        return [
            [torch.zeros(size, dtype=dtype, device=self.slots.device) for _ in "kv"]
            for _ in range(self.shape.layers)
        ]

    def hidden(self, weights, tokens, positions, cache=None):
        """Reads rows from their start, or with a cache one more token, at `positions`."""
        x = functional.embedding(tokens, weights["embedding"]).float()
        turn, visible = (self._cos[positions], self._sin[positions]), None
        if tokens.shape[1] == 1:
            visible = (self.slots <= positions)[None, None, None]
        names = "attention_norm", "qkv", "qkv_bias", "mix", "mlp_norm", "gate_up", "down"
        for index in range(self.shape.layers):
            layer = {name: weights[f"{index}/{name}"] for name in names}
            x = self._layer(layer, x, turn, positions, visible, cache and cache[index])
        return self._norm(x, weights["norm"]).to(weights["embedding"].dtype)

    def _norm(self, x, scale):
        return functional.rms_norm(x, scale.shape, scale, self.shape.norm_epsilon)

    def _layer(self, layer, x, turn, positions, visible, cache):
        shape, dtype, (cos, sin) = self.shape, layer["qkv"].dtype, turn
        normed = self._norm(x, layer["attention_norm"]).to(dtype)
        heads = functional.linear(normed, layer["qkv"], layer["qkv_bias"])
        heads = heads.unflatten(-1, (-1, shape.head_size)).transpose(1, 2)
        both, value = heads.split([shape.heads + shape.kv_heads, shape.kv_heads], 1)
        both = (both * cos + both.roll(shape.head_size // 2, -1) * sin).to(dtype)
        query, key = both.split([shape.heads, shape.kv_heads], 1)
        if cache:
            cache[0].index_copy_(2, positions, key)
            cache[1].index_copy_(2, positions, value)
        attend = functional.scaled_dot_product_attention
        if visible is None:
            mixed = attend(query, key, value, is_causal=True, enable_gqa=True).transpose(1, 2)
        else:
            # A group's heads stand in for queries, so the cache is read once and never copied.
            grouped = query.reshape(len(x), shape.kv_heads, -1, shape.head_size)
            mixed = attend(grouped, *cache, attn_mask=visible)
        x = x + functional.linear(mixed.reshape(x.shape), layer["mix"])
        normed = self._norm(x, layer["mlp_norm"]).to(dtype)
        gate, up = functional.linear(normed, layer["gate_up"]).chunk(2, -1)
        return x + functional.linear(functional.silu(gate) * up, layer["down"])
