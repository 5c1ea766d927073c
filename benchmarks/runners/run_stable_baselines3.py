import baselines
import common
from stable_baselines3 import PPO

if __name__ == "__main__":
    common.main(baselines.ppo_paths(PPO))
