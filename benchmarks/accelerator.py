"""Large compiled runs beside Rejax, on JAX's default device: `python benchmarks/accelerator.py`.

It needs `gymnax<1` and `rejax` in this environment, so that both libraries use the same JAX.
`--shrink 64` divides every size, to try the script on a CPU.
"""

import argparse
import time

import gymnax
import jax
import numpy as np
import rejax
from flax import linen

import tropism

LENGTH, EPOCHS, MINIBATCHES, RATE = 32, 4, 4, 1e-3

WORKLOADS = {  # The gymnax id, environments, rollouts and seeds.
    "CartPole, 4,096 environments": ("CartPole-v1", 4096, 500, 1),
    "CartPole, 65,536 environments": ("CartPole-v1", 65_536, 100, 1),
    "CartPole, 2,048 seeds": ("CartPole-v1", 16, 200, 2048),
    "Breakout, convolutional": ("Breakout-MinAtar", 256, 1220, 1),
}


def timed(function, *arguments):
    began = time.perf_counter()
    return jax.block_until_ready(function(*arguments)), time.perf_counter() - began


def run_tropism(name, envs, steps, seeds):
    """The return, the seconds of compiling, and those of training, which include setting up."""
    minibatch = envs * LENGTH // MINIBATCHES
    settings = tropism.PPO(
        learning_rate=RATE, rollout_steps=LENGTH, epochs=EPOCHS, minibatch_size=minibatch
    )
    env, options = tropism.from_gymnax(*gymnax.make(name)), {"envs": envs, "progress": False}

    def train(steps):
        if seeds == 1:
            return tropism.train(env, settings, steps=steps, **options)
        return tropism.train_many(
            env, settings, steps=steps, seeds=seeds, eval_episodes=0, **options
        )[0]

    (_, compiling), (agent, seconds) = timed(train, 1), timed(train, steps)
    return tropism.evaluate(agent, env, episodes=20).mean, compiling, seconds


class Pixels(linen.Module):
    """Tropism's encoder for a small image, in front of one of Rejax's networks."""

    inner: linen.Module

    def setup(self):
        self.convolution, self.dense = linen.Conv(16, (3, 3)), linen.Dense(128)

    def _encode(self, x):
        x = linen.relu(self.convolution(x.reshape(-1, 10, 10, 4)))
        return linen.relu(self.dense(x.reshape(len(x), -1)))

    def __call__(self, x, *rest):
        return self.inner(self._encode(x), *rest)

    def act(self, x, *rest):
        return self.inner.act(self._encode(x), *rest)

    def action_log_prob(self, x, *rest):
        return self.inner.action_log_prob(self._encode(x), *rest)

    def log_prob_entropy(self, x, *rest):
        return self.inner.log_prob_entropy(self._encode(x), *rest)


def run_rejax(name, envs, steps, seeds):
    algorithm = rejax.PPO.create(
        env=name,
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": (64, 64)},
        num_envs=envs,
        num_steps=LENGTH,
        num_epochs=EPOCHS,
        num_minibatches=MINIBATCHES,
        learning_rate=RATE,
        total_timesteps=steps,
        eval_freq=steps,
        skip_initial_evaluation=True,
    )
    if "MinAtar" in name:
        algorithm = algorithm.replace(
            actor=Pixels(algorithm.actor), critic=Pixels(algorithm.critic)
        )
    silent, keys = (
        algorithm.replace(eval_callback=lambda *_: ()),
        jax.random.split(jax.random.PRNGKey(0), seeds),
    )
    train, given = (silent.train, keys[0]) if seeds == 1 else (jax.vmap(silent.train), keys)
    compiled, compiling = timed(lambda: jax.jit(train).lower(given).compile())
    (state, _), seconds = timed(compiled, given)
    state = state if seeds == 1 else jax.tree.map(lambda x: x[0], state)
    return np.mean(algorithm.eval_callback(algorithm, state, keys[0])[1]), compiling, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--shrink", type=int, default=1)
    arguments = parser.parse_args()
    tropism.configure(cache=False)
    print(f"On {jax.devices()[0].device_kind}. The return is the first seed's.\n")
    print(f"| Workload | Library | Steps/s | Seconds compiling | Return |\n{'|---' * 5}|")
    for label, (name, *sizes) in WORKLOADS.items():
        if all(word.lower() in label.lower() for word in arguments.words):
            envs, rollouts, seeds = (-(-size // arguments.shrink) for size in sizes)
            steps = envs * LENGTH * rollouts
            for library, run in [("Tropism", run_tropism), ("Rejax", run_rejax)]:
                earned, compiling, seconds = run(name, envs, steps, seeds)
                cells = (
                    label,
                    library,
                    f"{seeds * steps / seconds:,.0f}",
                    f"{compiling:.1f}",
                    f"{earned:.1f}",
                )
                print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
