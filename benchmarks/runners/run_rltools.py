"""RLtools through its Gymnasium bridge. It compiles C++ for each problem, which is not timed."""

import common
import gymnasium as gym
import numpy as np
import rltools


class Pendulum(gym.ActionWrapper):
    """RLtools needs actions from -1 to 1. This costs less than Gymnasium's `RescaleAction`."""

    def __init__(self, seed):
        super().__init__(gym.make("Pendulum-v1"))
        self.action_space = gym.spaces.Box(-1, 1, (1,))
        self.reset(seed=seed)

    def action(self, action):
        return 2 * action


def train(algorithm, settings, per_call, steps, seed):
    seeds = iter(range(1000 * seed, 1000 * (seed + 1)))
    module = algorithm(lambda: Pendulum(next(seeds)), enable_evaluation=False, **settings)
    state = module.State(seed)

    def advance(count):
        for _ in range(count // per_call):
            state.step()

    advance(common.WARM_UP)
    seconds, total, env = common.timed(advance, steps), 0.0, Pendulum(seed)
    for _ in range(10):
        observation, _ = env.reset()
        for _ in range(env.spec.max_episode_steps):
            observation, reward, *_ = env.step(np.float32(state.action(observation)[:1]))
            total += reward
    return seconds, total / 10


def ppo(steps, seed):
    settings = {
        "N_ENVIRONMENTS": common.ENVS,
        "ON_POLICY_RUNNER_STEPS_PER_ENV": common.LENGTH,
        "N_EPOCHS": common.EPOCHS,
        "BATCH_SIZE": common.MINIBATCH,
        "OPTIMIZER_ALPHA": common.RATE,
        "ACTION_ENTROPY_COEFFICIENT": 0.0,
        "EPISODE_STEP_LIMIT": 200,
        "TOTAL_STEP_LIMIT": common.WARM_UP + steps,
    }
    return train(rltools.PPO, settings, common.ROLLOUT, steps, seed)


def sac(steps, seed):
    sizes = common.SMALL_SAC
    settings = {
        "ACTOR_BATCH_SIZE": sizes["batch"],
        "CRITIC_BATCH_SIZE": sizes["batch"],
        "OPTIMIZER_ALPHA": sizes["rate"],
        "N_WARMUP_STEPS": sizes["warmup"],
        "STEP_LIMIT": common.WARM_UP + steps,
    }
    return train(rltools.SAC, settings, 1, steps, seed)


if __name__ == "__main__":
    common.main({"ppo-pendulum": ppo, "sac-small": sac})
