"""A curriculum: gravity starts weak, grows while the car succeeds, and eases when it fails."""

from common import CAR_CONFIG, MOUNTAIN_CAR, options, train_with_a_break

import jaxppo

STEP, FIRST, FULL = 0.0001, 0.0005, 0.0025


def adjust_gravity(progress):
    # The level lives in the envs, so a resumed run goes on from it.
    gravity = FIRST if progress.iteration == 1 else progress.envs.get("gravity")[0]
    success = progress.metrics.get("episode/return", 0.5)
    gravity = min(max(gravity + STEP * (success > 0.7) - STEP * (success < 0.1), STEP), FULL)
    progress.envs.set("gravity", gravity)
    progress.log({"curriculum/gravity": gravity})
    if gravity == FULL:
        progress.set_coefficient("entropy_coef", 0.0)


steps, _ = options(307_200)
for kind, env in MOUNTAIN_CAR.items():
    workers = 2 if kind == "Gymnasium" else 0
    # With less entropy, the car settles on always pushing right, which weak gravity allows.
    config = CAR_CONFIG.replace(env=env, total_steps=steps, workers=workers, entropy_coef=0.1)
    result = train_with_a_break(config.replace(callbacks=[adjust_gravity]))
    success = jaxppo.evaluate(result.agent, env, episodes=50).mean_return  # In new envs.
    gravity = result.history["curriculum/gravity"][-1]
    print(f"{kind}: gravity {gravity:.4f} at the end, success {success:.2f} at full gravity")
