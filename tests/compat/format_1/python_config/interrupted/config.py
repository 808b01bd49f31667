import gymnasium as gym

from vecmask.config.references import Ref


class Halved(gym.ObservationWrapper):
    def observation(self, obs):
        return obs / 2


hyperparams = {
    "default": dict(
        n_envs=2,
        n_steps=24,
        batch_size=24,
        n_epochs=1,
        learning_rate=lambda left: left / 100,
        clip_range="lin_0.2",
        env_wrapper=[
            Halved,
            Ref("gymnasium.wrappers.FlattenObservation"),
            {"gymnasium.wrappers.TimeLimit": {"max_episode_steps": 4}},
        ],
        policy_kwargs=dict(net_arch=[8], activation_fn=Ref("torch.nn.ReLU")),
    )
}
