"""Its batch is whole episodes, and it takes all 4 epochs' steps on each."""

import common
import gym
from tensorforce import Agent


def loop(steps, seed):
    env = gym.make("CartPole-v1")
    env.seed(seed)
    network = [{"type": "dense", "size": 64, "activation": "tanh"}] * 2
    agent = Agent.create(
        agent="ppo",
        states={"type": "float", "shape": (4,)},
        actions={"type": "int", "num_values": 2},
        max_episode_timesteps=500,
        batch_size=10,
        network=network,
        baseline=network,
        baseline_optimizer=1.0,
        learning_rate=common.RATE,
        multi_step=common.EPOCHS,
        subsampling_fraction=1.0,
        state_preprocessing=None,
        config={"seed": seed},
    )

    def observe(observation, reward, done, info):
        agent.observe(terminal=done, reward=reward)

    return common.own_loop(
        agent.act, observe, env.reset, lambda a: (*env.step(a)[:3], False), steps
    )


if __name__ == "__main__":
    common.main({"own-loop": loop})
