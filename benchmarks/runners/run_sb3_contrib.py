from functools import partial

import common
from baselines import on_policy, train
from sb3_contrib import TRPO, RecurrentPPO

LSTM = partial(on_policy, RecurrentPPO, policy="MlpLstmPolicy", lstm_hidden_size=64)
TRUST = partial(on_policy, TRPO, epochs="n_critic_updates", more={"cg_max_steps": 10})

if __name__ == "__main__":
    common.main({"lstm": partial(train, LSTM), "trpo": partial(train, TRUST)})
