"""RND finds the flag while a Lagrangian limits how often the car pushes. Then a sweep with both."""

from common import CAR_CONFIG, LOG_COST, MOUNTAIN_CAR, late, options, train_with_a_break
from lagrangian import Lagrangian
from rnd import RND

import jaxppo

steps, seeds = options(307_200, seeds=2)
safe = Lagrangian(limit=0.7, rate=0.1)

for kind, env in MOUNTAIN_CAR.items():
    config = CAR_CONFIG.replace(env=env, total_steps=steps, loss_terms=LOG_COST, quiet=True)
    for methods in ({"rnd": RND()}, {"rnd": RND(), "safe": safe}):
        config = config.replace(methods=methods)
        result = train_with_a_break(config)
        success, cost = late(result, "episode/return"), late(result, "loss/cost")
        print(
            f"{kind}, {' and '.join(methods)}: success {success:.2f}, cost {cost:.3f} (limit 0.7)"
        )

    # On the JAX env, all members are one program.
    members = jaxppo.sweep(config, {"methods.rnd.scale": [0.001, 0.003], "seed": seeds})
    print(members)
