"""The machine's rate of float32 matrix products: the best of JAX's and NumPy's, in FLOP/s."""

import json
import timeit

import jax
import numpy as np

device = jax.devices()[0]
on_cpu = device.platform == "cpu"
size = 2048 if on_cpu else 8192
ones = np.ones((size, size), np.float32)
placed, square = jax.device_put(ones), jax.jit(lambda x: x @ x)
products = [lambda: square(placed).block_until_ready(), *[lambda: ones @ ones] * on_cpu]
seconds = min(min(timeit.repeat(product, number=1, repeat=10)) for product in products)
found = {"platform": device.platform, "device": device.device_kind, "devices": jax.device_count()}
print(json.dumps(found | {"flops": 2 * size**3 / seconds}))
