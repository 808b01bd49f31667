import numpy as np

import vecmask
from tests.compat import plant


class Tariff:
    def __init__(self, rates):
        self.rates = np.array(rates)


class Priced(plant.Jobs):
    def __init__(self, tariff):
        self.tariff = tariff

    def step(self, job):
        obs, reward, *rest = super().step(job)
        return obs, reward * float(self.tariff.rates[job]), *rest


params = dict(n_envs=2, n_steps=24, batch_size=24, n_epochs=1, learning_rate=0.01, callback=plant.Interrupt())
vecmask.train(
    "ppo_mask",
    Priced,
    env_kwargs=dict(tariff=Tariff([1, 2, 3, 2, 1])),
    params=params | dict(policy_kwargs=dict(net_arch=[8])),
    n_timesteps=192,
    log_folder="runs",
    eval_freq=48,
    eval_episodes=4,
    vec_env="dummy",
    name="priced",
    resume=True,
    seed=1,
)
