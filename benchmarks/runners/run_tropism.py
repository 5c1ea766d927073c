import functools
import os
import sys
import tempfile
import time

import common
import gymnasium as gym
import numpy as np
from common import CAPACITY, ENVS, OBSERVATION, WARM_UP

import tropism

ON_POLICY = {"epochs": common.EPOCHS, "minibatch_size": common.MINIBATCH, "gae_lambda": 0.95}
ON_POLICY |= {"rollout_steps": common.LENGTH, "learning_rate": common.RATE, "entropy_weight": 0.0}
PPO = tropism.PPO(**ON_POLICY)


def off_policy(kind, sizes, **own):
    return kind(
        network=tropism.Network(sizes["hidden"], "relu", layer_norm=False),
        batch_size=sizes["batch"],
        update_every=sizes["every"],
        gradient_steps=1,
        learning_rate=sizes["rate"],
        warmup_steps=sizes["warmup"],
        replay_capacity=CAPACITY,
        n_step=1,
        **own,
    )


DQN = off_policy(
    tropism.DQN, common.DQN, double=False, dueling=False, target_rate=1, target_every=50
)
SAC, SMALL_SAC = (
    off_policy(tropism.SAC, sizes, target_rate=0.005, policy_delay=1, pessimism=1)
    for sizes in (common.SAC, common.SMALL_SAC)
)
RELU_PPO = PPO.replace(network=tropism.Network(activation="relu"))


def train(env, settings, envs, warm_up, steps, seed):
    options = {"envs": envs, "progress": False, "eval_episodes": 0}  # No peer evaluates.
    agent = tropism.train(env, settings, steps=warm_up, seed=seed, **options)
    seconds = common.timed(tropism.train, env, agent, steps=steps, **options)
    return seconds, tropism.evaluate(agent, env.removeprefix("tropism/"), episodes=10).mean


def untrained():
    env = gym.make("CartPole-v1")
    return tropism.Agent(PPO, env.observation_space, env.action_space).policy()


def action(steps, seed):
    return common.repeated(functools.partial(untrained(), np.float32(OBSERVATION)), steps), None


def exported(steps, seed):
    import onnxruntime

    options, feed = onnxruntime.SessionOptions(), {"observation": np.float32([OBSERVATION])}
    options.intra_op_num_threads = 1
    with tempfile.TemporaryDirectory() as folder:
        untrained().export(f"{folder}/policy.onnx")
        session = onnxruntime.InferenceSession(f"{folder}/policy.onnx", options)
    return common.repeated(functools.partial(session.run, None, feed), steps), None


def loop(steps, seed):
    env, settings = gym.make("CartPole-v1"), PPO.replace(rollout_steps=common.ROLLOUT)
    agent = tropism.Agent(settings, env.observation_space, env.action_space, seed=seed)
    env.reset(seed=seed)
    return common.own_loop(agent.act, agent.observe, lambda: env.reset()[0], env.step, steps)


def process(steps, seed):
    curve = []
    tropism.train(
        "CartPole-v1",
        PPO,
        steps=steps,
        envs=ENVS,
        seed=seed,
        progress=False,
        callback=lambda row: curve.extend([(time.time(), row["return"])] * row["episodes"]),
    )
    return None, np.mean([earned for _, earned in curve[-20:]]), *curve


def first_update(steps, seed):
    def end_process(row):
        common.report(None, None)
        sys.stdout.flush()
        os._exit(0)

    options = {"seed": seed, "progress": False, "callback": end_process}
    tropism.train("CartPole-v1", tropism.PPO(), steps=steps, **options)


LSTM, TRPO = PPO.replace(network=tropism.Network(recurrent="lstm")), tropism.TRPO(**ON_POLICY)

if __name__ == "__main__":
    common.main(
        {
            "ppo": functools.partial(train, "CartPole-v1", PPO, ENVS, WARM_UP),
            "ppo-compiled": functools.partial(train, "tropism/CartPole-v1", PPO, ENVS, WARM_UP),
            "lstm": functools.partial(train, "CartPole-v1", LSTM, ENVS, WARM_UP),
            "trpo": functools.partial(train, "CartPole-v1", TRPO, ENVS, WARM_UP),
            "dqn": functools.partial(train, "CartPole-v1", DQN, 1, WARM_UP),
            "dqn-compiled": functools.partial(train, "tropism/CartPole-v1", DQN, 4, WARM_UP),
            "sac": functools.partial(train, "Pendulum-v1", SAC, 1, 300),
            "ppo-pendulum": functools.partial(train, "Pendulum-v1", RELU_PPO, ENVS, WARM_UP),
            "sac-small": functools.partial(train, "Pendulum-v1", SMALL_SAC, 1, WARM_UP),
            "action": action,
            "onnx": exported,
            "own-loop": loop,
            "first-process": process,
            "later-process": process,
            "first-start": first_update,
            "later-start": first_update,
        }
    )
