"""RLlib's PPO on simple_spread, with one shared policy, in this process. See `team_speed.py`."""

import fcntl
import json
import socket
import struct
import sys
import time

with (
    socket.socket() as handle
):  # It runs in a network namespace of its own, whose loopback is down.
    fcntl.ioctl(handle, 0x8914, struct.pack("16sH22x", b"lo", 1))


def main(steps, seed):
    import ray
    import torch
    from mpe2 import simple_spread_v4
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
    from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv
    from ray.tune.registry import register_env

    torch.set_num_threads(1)
    ray.init(num_cpus=1, include_dashboard=False, log_to_driver=False)
    register_env("spread", lambda _: ParallelPettingZooEnv(simple_spread_v4.parallel_env()))
    config = (
        PPOConfig()
        .environment("spread")
        .env_runners(num_env_runners=0, num_envs_per_env_runner=8, rollout_fragment_length=128)
        .multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")
        .rl_module(model_config=DefaultModelConfig(fcnet_hiddens=[64, 64], vf_share_layers=False))
        .training(train_batch_size_per_learner=1024, minibatch_size=256, num_epochs=10)
        .training(use_kl_loss=False)
        .debugging(seed=seed, log_level="ERROR")
    )
    algorithm = config.build_algo()

    def taken():
        return algorithm.train()["num_env_steps_sampled_lifetime"]

    first = now = taken()
    began = time.perf_counter()
    while now - first < steps:
        now = taken()
    rate = (now - first) / (time.perf_counter() - began)
    ray.shutdown()
    print(json.dumps({"rate": float(rate)}))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
