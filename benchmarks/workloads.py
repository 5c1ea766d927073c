"""One timed PPO run of one library on CartPole, printed as JSON. `speed.py` calls this.

Every library gets 8 environments, 128 steps, 4 epochs, minibatches of 256, Adam at 3e-4, and
separate 64-64 tanh networks for actor and critic. Compilation and warm-up are not timed.
"""

import json
import resource
import sys
import time

ENVS, LENGTH, EPOCHS, MINIBATCH, RATE = 8, 128, 4, 256, 3e-4
ROLLOUT = ENVS * LENGTH
WARM_UP = 2 * ROLLOUT


def run_tropism(path, steps, seed):
    import tropism

    settings = tropism.PPO(
        rollout_steps=LENGTH,
        epochs=EPOCHS,
        minibatch_size=MINIBATCH,
        learning_rate=RATE,
        gae_lambda=0.95,
        entropy_weight=0.0,
        network=tropism.Network(recurrent="lstm" if path == "lstm" else None),
    )
    env = "tropism/CartPole-v1" if path == "compiled" else "CartPole-v1"
    agent = tropism.train(env, settings, steps=WARM_UP, envs=ENVS, seed=seed, progress=False)
    began = time.perf_counter()
    tropism.train(env, agent, steps=steps, envs=ENVS, progress=False)
    seconds = time.perf_counter() - began
    return seconds, tropism.evaluate(agent, "CartPole-v1", episodes=10).mean


def run_baselines(kind, policy, steps, seed, **policy_kwargs):
    import torch
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    torch.set_num_threads(1)
    model = kind(
        policy,
        make_vec_env("CartPole-v1", n_envs=ENVS, seed=seed),
        n_steps=LENGTH,
        n_epochs=EPOCHS,
        batch_size=MINIBATCH,
        learning_rate=RATE,
        policy_kwargs={"net_arch": {"pi": [64, 64], "vf": [64, 64]}, **policy_kwargs},
        seed=seed,
    )
    model.learn(WARM_UP)
    began = time.perf_counter()
    model.learn(steps, reset_num_timesteps=False)
    seconds = time.perf_counter() - began
    return seconds, evaluate_policy(model, make_vec_env("CartPole-v1", seed=seed), 10)[0]


def run_sb3(path, steps, seed):
    from stable_baselines3 import PPO

    return run_baselines(PPO, "MlpPolicy", steps, seed)


def run_sbx(path, steps, seed):
    from sbx import PPO

    return run_baselines(PPO, "MlpPolicy", steps, seed)


def run_contrib(path, steps, seed):
    from sb3_contrib import RecurrentPPO

    return run_baselines(RecurrentPPO, "MlpLstmPolicy", steps, seed, lstm_hidden_size=64)


def run_rejax(path, steps, seed):
    import jax
    import rejax

    algorithm = rejax.PPO.create(
        env="CartPole-v1",
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": (64, 64)},
        num_envs=ENVS,
        num_steps=LENGTH,
        num_epochs=EPOCHS,
        num_minibatches=ROLLOUT // MINIBATCH,
        learning_rate=RATE,
        ent_coef=0.0,
        total_timesteps=steps,
        eval_freq=steps,
        skip_initial_evaluation=True,
    )
    key = jax.random.PRNGKey(seed)
    silent = algorithm.replace(eval_callback=lambda *_: ())
    train = jax.jit(silent.train).lower(key).compile()
    began = time.perf_counter()
    state, _ = jax.block_until_ready(train(key))
    seconds = time.perf_counter() - began
    return seconds, algorithm.eval_callback(algorithm, state, key)[1].mean()


RUNNERS = {
    "Tropism": run_tropism,
    "Stable-Baselines3": run_sb3,
    "SBX": run_sbx,
    "sb3-contrib": run_contrib,
    "Rejax": run_rejax,
}

if __name__ == "__main__":
    library, path, steps, seed = *sys.argv[1:3], *map(int, sys.argv[3:])
    seconds, mean_return = RUNNERS[library](path, steps, seed)
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    print(json.dumps({"speed": steps / seconds, "return": float(mean_return), "MB": megabytes}))
