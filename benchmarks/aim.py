"""Does a high learning rate make PPO collapse? `python -m benchmarks.aim`"""

import argparse
import tempfile
import warnings

import jaxppo
from tests.probes import aim_config

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seeds", type=int, default=10)
parser.add_argument("--no-kl-early-stopping", action="store_true", help="set target_kl=None")
flags = parser.parse_args()

warnings.simplefilter("ignore", jaxppo.TrainingWarning)
config = aim_config(256, learning_rate=3e-3, quiet=True)
if flags.no_kl_early_stopping:
    config = config.replace(target_kl=None)
for seed in range(flags.seeds):
    with tempfile.TemporaryDirectory() as folder:
        returns = jaxppo.train(config.replace(seed=seed, run_dir=folder)).history["episode/return"]
    print(f"seed {seed}: best {returns.max():.2f}, final {returns[-1]:.2f}", flush=True)
