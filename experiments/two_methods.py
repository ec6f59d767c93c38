"""RND finds the flag while a Lagrangian keeps the car off the wall. Then a sweep of both."""

from common import MOUNTAIN_CAR, late, options, train_with_a_break
from lagrangian import Lagrangian
from rnd import RND, config_for

import jaxppo

steps, seeds = options(409_600, seeds=2)
methods = {"rnd": RND(), "safe": Lagrangian(limit=0.01, rate=0.02)}

for kind, env in MOUNTAIN_CAR.items():
    config = config_for(env, steps).replace(methods=methods)
    result = train_with_a_break(config)
    success, cost = late(result, "episode/return"), late(result, "safe/cost")
    print(f"{kind}: success {success:.2f}, cost {cost:.4f} (limit 0.01)")

    # On the JAX env, all members are one program.
    members = jaxppo.sweep(
        config.replace(quiet=True), {"methods.rnd.scale": [0, 0.01], "seed": seeds}
    )
    print(members)
