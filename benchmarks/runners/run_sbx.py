from functools import partial

import common
from baselines import off_policy, ppo_paths, train
from sbx import DQN, PPO, SAC

Q = {"target_update_interval": 200, "exploration_fraction": 0.5}
SOFT = partial(off_policy, SAC, "Pendulum-v1", common.SAC)

if __name__ == "__main__":
    common.main(
        {
            **ppo_paths(PPO),
            "dqn": partial(train, partial(off_policy, DQN, "CartPole-v1", common.DQN, **Q)),
            "sac": partial(train, SOFT, env="Pendulum-v1", warm_up=300),
        }
    )
