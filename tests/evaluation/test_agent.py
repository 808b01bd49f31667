"""What an `Agent` thinks: its probabilities and its values."""

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import vecmask
from tests.evaluation.envs import Queue
from vecmask.algos.agent import Agent
from vecmask.envs.roster import AgentSpaces

RNG = np.random.default_rng(0)


class Masked(gym.Env):
    """One step under a mask that never changes."""

    def __init__(self, action_space, mask, shape=(5,)):
        self.observation_space, self.action_space = spaces.Box(0, 1, shape), action_space
        self.mask = np.array(mask, bool)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def action_masks(self):
        return self.mask

    def step(self, action):
        return self.observation_space.sample(), 0.0, True, False, {}


def with_opinions(model):
    """An untrained policy is nearly even, which would hide a wrong probability."""
    with torch.no_grad():
        for weights in model.policy.parameters():
            weights.normal_(std=0.25, generator=torch.Generator().manual_seed(weights.numel()))
    return model


FLAGS = [1, 0, 1, 1]
TABLE = [[1, 0], [0, 1], [1, 1]]
CASES = {
    "ours": (vecmask.MaskablePPO, "MlpPolicy", Masked(spaces.Discrete(4), FLAGS)),
    "stock": (sb3_contrib.MaskablePPO, "MlpPolicy", Masked(spaces.Discrete(4), FLAGS)),
    "lstm": (vecmask.MaskableRecurrentPPO, "MlpLstmPolicy", Masked(spaces.Discrete(4), FLAGS)),
    "set": (vecmask.MaskablePPO, "SetPolicy", Masked(spaces.Discrete(4), FLAGS, (4, 3))),
    "dimensions": (vecmask.MaskablePPO, "MlpPolicy", Masked(spaces.MultiDiscrete([2, 3]), [1, 1, 0, 1, 1])),
    "bits": (vecmask.MaskablePPO, "MlpPolicy", Masked(spaces.MultiBinary(2), [1, 1, 0, 1])),
    "dependent": (vecmask.MaskablePPO, "MlpPolicy", Masked(spaces.MultiDiscrete([3, 2]), TABLE)),
    "grid": (vecmask.MaskablePPO, "SetPolicy", Masked(spaces.MultiDiscrete([3, 2]), TABLE, (3, 2, 4))),
}


@pytest.mark.parametrize("case", CASES)
def test_the_probabilities_are_those_with_which_it_samples(case):
    cls, policy, env = CASES[case]
    agent = Agent(with_opinions(cls(policy, env, seed=0)))
    obs = RNG.random(env.observation_space.shape, np.float32)
    probabilities = agent.probabilities(obs, env.mask)
    assert np.array_equal(probabilities > 0, env.mask)

    count = 4000
    actions = agent.predict(np.stack([obs] * count), np.stack([env.mask] * count), deterministic=False)[0]
    columns = actions.reshape(count, -1).astype(int).T
    shares = np.zeros(env.mask.shape)
    if env.mask.ndim > 1:
        np.add.at(shares, tuple(columns), 1 / count)
    else:
        np.add.at(shares, columns + 2 * np.arange(len(columns))[:, None], 1 / count)
    assert probabilities == pytest.approx(shares, abs=0.04)


@pytest.mark.parametrize("case", CASES)
def test_a_batch_has_a_row_for_each_observation_and_draws_nothing(case):
    cls, policy, env = CASES[case]
    agent = Agent(with_opinions(cls(policy, env, seed=0)))
    batch = RNG.random((3, *env.observation_space.shape), np.float32)
    draws = torch.get_rng_state()
    for ask, shape in ((agent.probabilities, env.mask.shape), (agent.values, ())):
        answers = ask(batch, [env.mask] * 3)
        assert answers.shape == (3, *shape)
        assert answers[2] == pytest.approx(ask(batch[2], env.mask), abs=1e-5)
    assert torch.equal(draws, torch.get_rng_state())


@pytest.mark.filterwarnings("error:The given NumPy array is not writable")
def test_a_mask_that_is_read_only_draws_no_warning():
    agent = Agent(vecmask.MaskablePPO("MlpPolicy", Masked(spaces.Discrete(4), FLAGS)))
    torch.set_warn_always(True)
    try:
        probabilities = agent.probabilities(np.zeros(5), np.frombuffer(bytes(FLAGS), bool))
    finally:
        torch.set_warn_always(False)
    assert np.array_equal(probabilities > 0, FLAGS)


def test_a_q_learner_has_a_value_for_each_action_and_is_sure_of_its_best():
    model = with_opinions(vecmask.MaskableDQN("MlpPolicy", Masked(spaces.Discrete(4), FLAGS), buffer_size=1))
    agent, obs = Agent(model), RNG.random(5, np.float32)
    q_values = model.q_net(torch.as_tensor(obs)[None])[0].detach().numpy()
    assert agent.values(obs, FLAGS) == pytest.approx(np.where(FLAGS, q_values, -np.inf))
    assert agent.probabilities(obs, FLAGS).tolist() == np.eye(4)[agent.predict(obs, FLAGS)[0]].tolist()


def test_it_answers_for_what_the_model_sees_in_its_own_stack():
    normalizer = VecNormalize(vecmask.MaskedDummyVecEnv([Queue] * 2))
    venv = VecFrameStack(normalizer, 3)
    model = with_opinions(vecmask.MaskablePPO("MlpPolicy", venv))
    agent, state = Agent(model, normalizer, n_stack=3), None
    agent.predict(np.ones(5), np.ones(5, bool))  # The statistics move on after this.
    stacked = venv.reset()
    normalizer.training = False
    for _ in range(3):
        raw, masks = normalizer.get_original_obs(), venv.action_masks()
        with torch.no_grad():
            expected = model.policy.get_distribution(torch.as_tensor(stacked), masks).distribution.probs
            values = model.policy.predict_values(torch.as_tensor(stacked))[:, 0]
        assert agent.probabilities(raw, masks, state=state) == pytest.approx(expected.numpy(), abs=1e-5)
        assert agent.values(raw, masks, state=state) == pytest.approx(values.numpy(), abs=1e-5)
        actions, state = agent.predict(raw, masks, state)
        stacked = venv.step(actions)[0]


def test_an_lstm_answers_from_its_state_and_leaves_that_as_it_was():
    env = Masked(spaces.Discrete(4), FLAGS)
    options = {"shared_lstm": True, "enable_critic_lstm": False}
    agent = Agent(with_opinions(vecmask.MaskableRecurrentPPO("MlpLstmPolicy", env, policy_kwargs=options)))
    first, second = RNG.random((2, 5), np.float32)
    state = agent.predict(first, FLAGS)[1]
    before = np.array(state.recurrent)
    probabilities = agent.probabilities(second, FLAGS, state=state)
    assert probabilities != pytest.approx(agent.probabilities(second, FLAGS))
    assert agent.values(second, FLAGS, state=state) != pytest.approx(agent.values(second, FLAGS))
    assert probabilities.argmax() == agent.predict(second, FLAGS, state)[0]
    assert np.array_equal(before, state.recurrent)


def test_where_an_episode_starts_in_a_batch_an_lstm_answers_as_with_no_state():
    env = Masked(spaces.Discrete(4), FLAGS)
    options = {"shared_lstm": True, "enable_critic_lstm": False}
    agent = Agent(with_opinions(vecmask.MaskableRecurrentPPO("MlpLstmPolicy", env, policy_kwargs=options)))
    first, second = RNG.random((2, 2, 5), np.float32)
    masks = [env.mask] * 2
    state = agent.predict(first, masks)[1]
    for ask in (agent.probabilities, agent.values):
        fresh, going_on = ask(second, masks), ask(second, masks, state=state)
        answers = ask(second, masks, state=state, episode_start=np.array([True, False]))
        np.testing.assert_allclose(answers, [fresh[0], going_on[1]], atol=1e-6)
        for row in range(2):
            assert fresh[row] != pytest.approx(going_on[row], abs=1e-5)


def test_an_agent_with_fewer_actions_than_the_others_gets_only_its_own():
    env = Masked(spaces.Discrete(4), FLAGS)
    roster = AgentSpaces(
        dict.fromkeys("ab", env.observation_space), {"a": spaces.Discrete(2), "b": spaces.Discrete(4)}
    )
    agent = Agent(vecmask.MaskablePPO("MlpPolicy", env), roster=roster)
    assert agent.probabilities(np.zeros(5), [False, True], agent="a").tolist() == [0, 1]


def test_a_model_without_masks_answers_without_them_and_one_with_masks_needs_them():
    assert Agent(sb3.A2C("MlpPolicy", "CartPole-v1")).probabilities(np.zeros(4)).sum() == pytest.approx(1)
    with pytest.raises(vecmask.MaskError, match="pass action_masks"):
        Agent(vecmask.MaskablePPO("MlpPolicy", Queue())).probabilities(np.zeros(5))


def test_what_has_no_meaning_is_an_error():
    continuous = Agent(vecmask.PPO("MlpPolicy", "Pendulum-v1"))
    assert continuous.values(np.zeros(3)).shape == ()
    with pytest.raises(vecmask.VecmaskError, match="continuous actions"):
        continuous.probabilities(np.zeros(3))
    with pytest.raises(vecmask.VecmaskError, match="SAC has no values"):
        Agent(sb3.SAC("MlpPolicy", "Pendulum-v1", buffer_size=1)).values(np.zeros(3))
    recurrent = Agent(sb3_contrib.RecurrentPPO("MlpLstmPolicy", "CartPole-v1"))
    with pytest.raises(vecmask.VecmaskError, match="Leave out state"):
        recurrent.values(np.zeros(4), state=recurrent.predict(np.zeros(4))[1])
