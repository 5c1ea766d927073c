"""One program for both libraries: `python tensorforce_program.py MODULE SEED`. See migrated.py."""

import importlib
import json
import sys
import time

library = importlib.import_module(sys.argv[1])
NETWORK = {"type": "auto", "rnn": False}
AGENT = {
    "agent": "ppo",
    "network": NETWORK,
    "batch_size": 12,
    "update_frequency": 1,
    "multi_step": 5,
    "learning_rate": 0.0018,
    "likelihood_ratio_clipping": 0.1,
    "discount": 0.9985,
    "subsampling_fraction": 1.0,
    "baseline": NETWORK,
    "baseline_optimizer": {"optimizer": "adam", "learning_rate": 0.0037, "multi_step": 10},
    "config": {"seed": int(sys.argv[2])},
}


def reached(runner):
    return sum(runner.episode_returns[-10:]) >= 4750


began = time.perf_counter()
runner = library.Runner(AGENT, {"environment": "gym", "level": "CartPole-v1"}, 500)
runner.run(num_episodes=100, use_tqdm=False, callback=lambda runner, _: not reached(runner))
found = {"episodes": runner.episodes, "steps": runner.timesteps, "reached": bool(reached(runner))}
print(json.dumps({**found, "seconds": time.perf_counter() - began}))
