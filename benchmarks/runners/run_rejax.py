import common
import jax
import rejax


def train(kind, steps, seed, env="CartPole-v1", **settings):
    """Also returns the seconds of compiling."""
    budget = {"total_timesteps": steps, "eval_freq": steps, "skip_initial_evaluation": True}
    algorithm, key = kind.create(env=env, **budget, **settings), jax.random.PRNGKey(seed)
    silent, results = algorithm.replace(eval_callback=lambda *_: ()), []
    compiling = common.timed(lambda: results.append(jax.jit(silent.train).lower(key).compile()))
    seconds = common.timed(lambda: results.append(jax.block_until_ready(results[0](key))))
    return seconds, algorithm.eval_callback(algorithm, results[1][0], key)[1].mean(), compiling


def ppo(steps, seed, envs=common.ENVS, length=common.LENGTH, minibatch=common.MINIBATCH, **more):
    return train(
        rejax.PPO,
        steps,
        seed,
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": (64, 64)},
        num_envs=envs,
        num_steps=length,
        num_epochs=common.EPOCHS,
        num_minibatches=envs * length // minibatch,
        learning_rate=common.RATE,
        ent_coef=0.0,
        **more,
    )


def dqn(steps, seed):
    """It updates after each step of all environments, so an update every 4 steps takes 4."""
    sizes = common.DQN
    return train(
        rejax.DQN,
        steps,
        seed,
        agent_kwargs={"activation": "relu"},
        num_envs=sizes["every"],
        num_epochs=1,
        batch_size=sizes["batch"],
        buffer_size=common.CAPACITY,
        fill_buffer=sizes["warmup"],
        learning_rate=sizes["rate"],
        target_update_freq=200,
        exploration_fraction=10_000 / steps,
        ddqn=False,
    )


if __name__ == "__main__":
    common.main({"ppo-compiled": ppo, "dqn-compiled": dqn})
