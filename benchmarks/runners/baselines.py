"""Stable-Baselines3, and the two libraries that share its interface."""

import functools
import time

import common
import numpy as np
import torch
from common import ENVS, WARM_UP
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

torch.set_num_threads(1)

ON_POLICY = {"n_steps": common.LENGTH, "batch_size": common.MINIBATCH, "learning_rate": common.RATE}


def on_policy(kind, seed, policy="MlpPolicy", epochs="n_epochs", more=(), **shape):
    shape["net_arch"] = {"pi": [64, 64], "vf": [64, 64]}
    env, own = make_vec_env("CartPole-v1", n_envs=ENVS, seed=seed), {epochs: common.EPOCHS}
    return kind(policy, env, policy_kwargs=shape, seed=seed, **ON_POLICY, **own, **dict(more))


def off_policy(kind, env, sizes, seed, **own):
    return kind(
        "MlpPolicy",
        env,
        policy_kwargs={"net_arch": sizes["hidden"]},
        batch_size=sizes["batch"],
        train_freq=sizes["every"],
        gradient_steps=1,
        learning_rate=sizes["rate"],
        learning_starts=sizes["warmup"],
        buffer_size=common.CAPACITY,
        seed=seed,
        **own,
    )


def train(make, steps, seed, env="CartPole-v1", warm_up=WARM_UP):
    model = make(seed).learn(warm_up)
    seconds = common.timed(model.learn, steps, reset_num_timesteps=False)
    return seconds, evaluate_policy(model, make_vec_env(env, seed=seed), 10)[0]


def action(kind, steps, seed):
    predict = on_policy(kind, seed).predict
    call = functools.partial(predict, np.float32(common.OBSERVATION), deterministic=True)
    return common.repeated(call, steps), None


def process(kind, steps, seed):
    curve = []

    def note(scope, _):
        curve.extend((time.time(), x["episode"]["r"]) for x in scope["infos"] if "episode" in x)
        return True

    on_policy(kind, seed).learn(steps, callback=note)
    return None, np.mean([earned for _, earned in curve[-20:]]), *curve


def ppo_paths(kind):
    return {
        "ppo": functools.partial(train, functools.partial(on_policy, kind)),
        **dict.fromkeys(("action", "onnx"), functools.partial(action, kind)),
        **dict.fromkeys(("first-process", "later-process"), functools.partial(process, kind)),
    }
