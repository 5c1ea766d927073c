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


class Compiling:
    """Adds up the seconds that JAX spends lowering and compiling."""

    seconds = 0.0

    @classmethod
    def note(cls, event, seconds, **details):
        cls.seconds += seconds * event.endswith(
            ("backend_compile_duration", "mlir_module_duration")
        )


def timed(function):
    """The result, the seconds of compiling, and all other seconds."""
    Compiling.seconds, began = 0.0, time.perf_counter()
    result = jax.block_until_ready(function())
    return result, Compiling.seconds, time.perf_counter() - began - Compiling.seconds


def run_tropism(name, envs, steps, seeds):
    sizes = {
        "rollout_steps": LENGTH,
        "epochs": EPOCHS,
        "minibatch_size": envs * LENGTH // MINIBATCHES,
    }
    settings, env = (
        tropism.PPO(learning_rate=RATE, **sizes),
        tropism.from_gymnax(*gymnax.make(name)),
    )
    options = {"steps": steps, "envs": envs, "progress": False}
    if seeds == 1:
        agent, *times = timed(lambda: tropism.train(env, settings, **options))
    else:
        agents, *times = timed(
            lambda: tropism.train_many(env, settings, seeds=seeds, eval_episodes=0, **options)
        )
        agent = agents[0]
    return tropism.evaluate(agent, env, episodes=20).mean, *times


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
    if seeds == 1:
        (state, _), *times = timed(lambda: jax.jit(silent.train)(keys[0]))
    else:
        (states, _), *times = timed(lambda: jax.jit(jax.vmap(silent.train))(keys))
        state = jax.tree.map(lambda x: x[0], states)
    return np.mean(algorithm.eval_callback(algorithm, state, keys[0])[1]), *times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--shrink", type=int, default=1)
    arguments = parser.parse_args()
    tropism.configure(cache=False)
    jax.monitoring.register_event_duration_secs_listener(Compiling.note)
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
