"""A trained policy for a program of the user's own: raw observations in, an action out."""

import secrets
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from vecmask import nested
from vecmask.algos.compiled_model import CompiledModel, missing_masks
from vecmask.envs.adapting import SpaceAdapter
from vecmask.envs.pipeline import ClipActions, Normalize, Pipeline, frame_shapes
from vecmask.envs.registry import api_of
from vecmask.envs.roster import AgentSpaces
from vecmask.errors import ConfigError, MaskError, Problem, VecmaskError, one_line
from vecmask.masks.arrays import as_array
from vecmask.masks.given import checked_masks, one_for_each
from vecmask.masks.layout import MaskLayout
from vecmask.nested import Obs
from vecmask.play.episodes import Listed
from vecmask.play.search import DEFAULT_METHOD, Budget, Method, check_seconds
from vecmask.play.solutions import Solution

if TYPE_CHECKING:  # A compiled model acts with no torch.
    from stable_baselines3.common.base_class import BaseAlgorithm
    from stable_baselines3.common.vec_env import VecNormalize

    from vecmask.algos.model_player import ModelPlayer
    from vecmask.algos.searching import Solver


class Unopened(NamedTuple):
    """A saved model's compiled form, and what loads the model itself with its `VecNormalize`."""

    compiled: CompiledModel
    open: Callable[[], tuple["BaseAlgorithm", "VecNormalize | None"]]


class State(NamedTuple):
    """What an agent remembers of its episodes. Hand it back to `predict` unchanged.

    :param frames: the stacked frames of each part of the observation, or None
    :param recurrent: the LSTM's hidden and cell states, or None

    Example::

        from vecmask.algos.agent import Agent
        model = vecmask.MaskableRecurrentPPO("MlpLstmPolicy", gym.make("Taxi-v4"))
        action, state = Agent(model).predict(0, [1] * 6)
        hidden, cell = state.recurrent
    """

    frames: dict[Any, np.ndarray] | None
    recurrent: Any


class _Batch(NamedTuple):
    """The arguments of one call, as the model takes them.

    :param was_a_batch: the caller gave a batch, and not one observation
    :param roster: the agents' spaces, if they differ
    """

    obs: Obs
    masks: Any
    starts: np.ndarray
    recurrent: Any
    was_a_batch: bool
    roster: AgentSpaces | None

    def recurrent_after_starts(self) -> Any:
        """Return the LSTM's state, which is zero in the rows where an episode has just begun."""
        if self.recurrent is None:
            return None
        return tuple(np.where(self.starts[:, None], 0, part) for part in self.recurrent)


class Agent:
    """A model with its run's preprocessing: padding, adapted spaces, normalisation and frame stacking.

    `load` returns one. It keeps nothing between calls, so it can play any number of games, from any
    number of threads.

    :param model: an SB3 model; `.takes_masks` says whether it needs masks
    :param normalizer: the `VecNormalize` of its training
    :param n_stack: how many frames it sees at once
    :param roster: the spaces of a PettingZoo env's agents
    :param adapter: the env's own spaces, if the model has others

    Example::

        from vecmask.algos.agent import Agent
        agent = Agent(vecmask.PPO("MlpPolicy", "CartPole-v1"))
        print(agent.takes_masks)
    """

    def __init__(
        self,
        model: "BaseAlgorithm | Unopened",
        normalizer: "VecNormalize | None" = None,
        n_stack: int = 1,
        roster: AgentSpaces | None = None,
        adapter: SpaceAdapter | None = None,
    ) -> None:
        self._player: ModelPlayer | CompiledModel
        if isinstance(model, Unopened):
            self._open = model.open
            self._act_with(model.compiled, model.compiled.normalize)
        else:
            self._act_with(_player_of(model), normalizer)
        with_spaces = model.compiled if isinstance(model, Unopened) else model
        self._observation_space = with_spaces.observation_space
        self.n_stack = n_stack
        self.roster = roster
        self.adapter = adapter or SpaceAdapter(spaces.Space(), with_spaces.action_space)
        self.search_settings: dict[str, Any] = {}
        self.mixes = False
        self.takes_masks = self._player.takes_masks
        self.parts: dict[Any, spaces.Space] = nested.parts(self._observation_space)
        # The env's own, where they are known. A model's do not tell on which axis an image had its channels.
        self.raw_shapes: list[tuple[int, ...]] = []
        self._frame_shapes = {key: frame_shapes(part, n_stack) for key, part in self.parts.items()}

    def _act_with(self, player: "ModelPlayer | CompiledModel", normalizer: Any) -> None:
        self._normalizer = normalizer
        self._built_at: list[float] | None = None
        self._player = player

    def _opened(self) -> "ModelPlayer":
        """Return the model in torch, which acts from then on, so that a change to it takes effect."""
        if not isinstance(self._player, CompiledModel):
            return self._player
        model, normalizer = self._open()
        player = _player_of(model)
        self._act_with(player, normalizer)
        return player

    @property
    def model(self) -> "BaseAlgorithm":
        """The SB3 model. The first look at a loaded agent's may import torch."""
        return self._opened().model

    @property
    def normalizer(self) -> "VecNormalize | None":
        """The `VecNormalize` of its training, if it had one."""
        self._opened()
        return self._normalizer

    @cached_property
    def solver(self) -> "Solver":
        """What searches for it.

        :meta private:
        """
        from vecmask.algos.searching import Solver
        from vecmask.vec.normalizers import reward_unit

        return Solver(self._opened(), reward_unit=reward_unit(self.normalizer), **self.search_settings)

    def of(self, agent: Any) -> "Agent":
        """Return the part of it that plays this agent of a PettingZoo env.

        :meta private:
        """
        return self

    @property
    def pipeline(self) -> Pipeline:
        """What it does to observations and actions. It follows statistics that are still being learnt."""
        normalizer = self._normalizer
        counts = []
        if getattr(normalizer, "norm_obs", False):
            counts = [statistics.count for statistics in nested.parts(normalizer.obs_rms).values()]
        if counts != self._built_at:
            self._pipeline = Pipeline.for_policy(
                self._observation_space, self.adapter, normalizer, self.n_stack
            )
            self._built_at = counts
        return self._pipeline

    def predict(
        self,
        obs: Obs,
        action_masks: Any = None,
        state: State | None = None,
        episode_start: Any = None,
        deterministic: bool | None = None,
        *,
        agent: Any = None,
    ) -> tuple[np.ndarray, State | None]:
        """Return actions for one observation or a batch, and the state to pass with the next one.

        Both are in the env's own spaces. A batch of Tuple or Dict actions is an array of objects.

        :param obs: as the env gives it, after any `env_wrapper`
        :param action_masks: flags or the legal actions, as the env gives them. For dependent choices, its
            table, its list of combinations or its method `next_action_mask`. For a batch, a list of those.
        :param state: None at the start of an episode. It stays None without frame stacking or an LSTM.
        :param episode_start: where in a batch a new episode has begun
        :param deterministic: take the likeliest action, not a sample. By default it does, unless its run was
            scored on samples because its game calls for a mixed strategy.
        :param agent: whose turn it is, if the agents of a PettingZoo env differ

        Example::

            from vecmask.algos.agent import Agent
            env = gym.make("Taxi-v4")
            obs, info = env.reset()
            action, state = Agent(vecmask.MaskablePPO("MlpPolicy", env)).predict(obs, info["action_mask"])
        """
        if deterministic is None:
            deterministic = not self.mixes
        if not deterministic and isinstance(self._player, CompiledModel) and not self._player.can_sample:
            self._opened()
        pipeline = self.pipeline
        batch = self._prepare(pipeline, obs, action_masks, state, episode_start, agent)
        actions, recurrent = self._player.actions(
            batch.obs, batch.masks, batch.recurrent, batch.starts, deterministic
        )
        actions = pipeline.actions(actions)
        if batch.roster is not None:
            actions = batch.roster.action(agent, actions)
        if not batch.was_a_batch:
            actions = actions[0]
        if self.n_stack > 1:
            return actions, State(nested.parts(batch.obs), recurrent)
        if recurrent is not None:
            return actions, State(None, recurrent)
        return actions, None

    def probabilities(
        self,
        obs: Obs,
        action_masks: Any = None,
        *,
        state: State | None = None,
        episode_start: Any = None,
        agent: Any = None,
    ) -> np.ndarray:
        """Return how likely the policy is to sample each action, for one observation or a batch.

        An illegal action has exactly 0. The numbers are laid out as a mask's flags: `(n,)` for Discrete
        actions, and for several dimensions one after another, each summing to 1. Dependent choices, and a
        `SetPolicy` on a grid, give a table of the combinations. A Q-learner puts 1 on its best legal action.
        Continuous actions have none, which is an error.

        :param obs: as for `predict`
        :param action_masks: as for `predict`
        :param state: the one that `predict` would get with this observation; None at an episode's start
        :param episode_start: as for `predict`
        :param agent: as for `predict`

        Example::

            from vecmask.algos.agent import Agent
            env = gym.make("Taxi-v4")
            obs, info = env.reset()
            agent = Agent(vecmask.MaskablePPO("MlpPolicy", env))
            print(agent.probabilities(obs, info["action_mask"]))
        """
        batch = self._prepare(self.pipeline, obs, action_masks, state, episode_start, agent)
        probabilities = self._opened().probabilities(batch.obs, batch.masks, batch.recurrent_after_starts())
        return _as_asked(probabilities, batch, agent)

    def values(
        self,
        obs: Obs,
        action_masks: Any = None,
        *,
        state: State | None = None,
        episode_start: Any = None,
        agent: Any = None,
    ) -> np.ndarray:
        """Return the discounted return that the model expects, for one observation or a batch.

        A critic gives one number for each observation. A Q-learner gives one for each action, with -inf for
        the illegal ones. They are in the units of training's rewards, which `normalize` scales. A model with
        neither, such as SAC or ARS, has none, which is an error.

        :param obs: as for `predict`
        :param action_masks: as for `predict`
        :param state: the one that `predict` would get with this observation; None at an episode's start
        :param episode_start: as for `predict`
        :param agent: as for `predict`

        Example::

            from vecmask.algos.agent import Agent
            env = gym.make("Taxi-v4")
            obs, info = env.reset()
            agent = Agent(vecmask.MaskableDQN("MlpPolicy", env))
            print(agent.values(obs, info["action_mask"]))
        """
        batch = self._prepare(self.pipeline, obs, action_masks, state, episode_start, agent)
        values = self._opened().values(batch.obs, batch.masks, batch.recurrent_after_starts())
        return _as_asked(values, batch, agent)

    def solve(
        self,
        env: gym.Env,
        search: str | None = DEFAULT_METHOD,
        *,
        seed: int | None = None,
        options: Mapping[str, Any] | None = None,
        seconds: float | None = None,
    ) -> Solution:
        """Reset an env to one instance, and play the best episode that a search finds by the run's objective.

        Ctrl-C gives the best so far. The env is reset more than once, and is left reset.

        :param env: a Gymnasium env, under the run's `env_wrapper`
        :param search: "rollout:K", "sample:N", "mcts:N" or "none"
        :param seed: for `reset`; by default a new one
        :param options: for `reset`
        :param seconds: go on improving until they are up

        Example::

            from vecmask.algos.agent import Agent
            from examples.one_machine import OneMachine
            agent = Agent(vecmask.MaskablePPO("SetPolicy", OneMachine()))
            print(agent.solve(OneMachine(), "rollout:3", seed=1).actions)
        """
        method = Method.named(search, "search")
        check_seconds(seconds, [method], "seconds")
        seed = secrets.randbits(30) if seed is None else int(seed)
        if seed < 0:
            raise ConfigError(Problem("seed", f"{seed} is below 0.", "Raise it.", code="invalid-value"))
        instances = Listed(1, seed, [options] if options else (), own_seeds=[seed])
        return self.solver.solve(env, self._pipeline_for(env), method, Budget(seconds), instances)

    def search(
        self,
        env: Any,
        obs: Obs,
        method: str = DEFAULT_METHOD,
        *,
        action_masks: Any = None,
        perfect_information: bool = False,
    ) -> Any:
        """Return the best next action in a live env or game, which is left as it was.

        It takes no agent with an LSTM or a frame stack, whose memory it would lack.

        :param env: a Gymnasium env in the middle of an episode, under the run's `env_wrapper`; or a
            turn-based PettingZoo game, in which the policy then stands in for the other players
        :param obs: its newest observation; in a game, that of the player whose turn it is
        :param method: "rollout:K", "sample:N", "mcts:N" or "none"
        :param action_masks: the present mask, if the env has that only in its info
        :param perfect_information: the game hides nothing, if the run's entry does not say so

        Example::

            from vecmask.algos.agent import Agent
            from examples.one_machine import OneMachine
            env = OneMachine()
            obs, info = env.reset(seed=1)
            env.step(Agent(vecmask.MaskablePPO("SetPolicy", env)).search(env, obs, "rollout:3"))
        """
        from vecmask.algos.searching import explaining_a_missing_reset
        from vecmask.policies.traits import traits_of

        if self.n_stack > 1 or traits_of(self.model.policy).is_recurrent:
            what = "knows nothing of the earlier steps, which an LSTM or a frame stack needs."
            raise ConfigError(Problem("search", what, "Use solve.", code="cannot-search"))
        parsed = Method.named(method, "method")
        with explaining_a_missing_reset():
            if api_of(env) == "aec":
                self._check_game(perfect_information)
                env = self.solver.seat_in(env, self.pipeline, parsed)
            return self.solver.decide(env, self._pipeline_for(env), parsed, obs, action_masks)

    def _check_game(self, perfect_information: bool) -> None:
        if not (perfect_information or self.solver.perfect_information):
            what = "copies the game, and so would see whatever that hides, such as the other hands."
            fix = "If it hides nothing, pass perfect_information=True."
            raise ConfigError(Problem("search", what, fix, code="cannot-search"))
        if self.roster is not None and not self.roster.treats_all_alike:
            what = "has the policy play every seat, and this one tells its agents apart."
            raise ConfigError(Problem("search", what, "Use vecmask evaluate --search.", code="cannot-search"))

    def _pipeline_for(self, env: gym.Env) -> Pipeline:
        """Return its preprocessing for an env to search, which may have another number of items."""
        from vecmask.algos.model_player import misfit

        if not isinstance(env, gym.Env):
            what = f"is a {type(env).__name__}, and not one Gymnasium env."
            fix = "Give one. For a turn-based game, call search at each turn."
            raise ConfigError(Problem("env", what, fix, code="cannot-search"))
        adapter = None
        if self.adapter.leaves or self.adapter.layout is not None:
            adapter = SpaceAdapter(env.observation_space, env.action_space, self.adapter.arguments[2])
        stages = Pipeline.for_policy(
            self.model.observation_space, adapter, self.normalizer, self.n_stack
        ).stages
        if all(isinstance(stage, Normalize) for stage in stages):  # The others change the spaces.
            reason = misfit(self.model, env)
            if reason:
                what = f"is not like the one that the agent was trained on: {reason}."
                raise ConfigError(Problem("env", what, "Apply the run's env_wrapper.", code="not-as-trained"))
        space = self.model.action_space
        if isinstance(space, spaces.Box):
            stages += (ClipActions(space.low, space.high),)
        return Pipeline(stages)

    def _prepare(
        self, pipeline: Pipeline, obs: Obs, masks: Any, state: State | None, episode_start: Any, agent: Any
    ) -> _Batch:
        roster = self._roster_for(agent)
        if roster is not None:
            obs = roster.observation(agent, obs)
            if roster.has_unequal_choices:
                masks = self._padded_masks(masks, roster, agent)
        adapting, for_batches = pipeline.halves
        obs, was_a_batch = self._as_batch(self._adapted(adapting, obs))
        count = len(obs if type(obs) is np.ndarray else next(nested.leaves(obs))[1])
        starts = np.ones(count, bool)
        frames = None
        recurrent = None
        if state is not None:
            starts[:] = False if episode_start is None else episode_start
            recurrent = state.recurrent
            if state.frames is not None:
                frames = (state.frames.get(None, state.frames),)
        obs = for_batches.observations(obs, frames, starts)[0]
        return _Batch(obs, self._checked_masks(masks, obs, count), starts, recurrent, was_a_batch, roster)

    def _roster_for(self, agent: Any) -> AgentSpaces | None:
        """Return the agents' spaces, unless the policy treats all agents alike."""
        if self.roster is None or self.roster.treats_all_alike:
            return None
        if agent not in self.roster.agents:
            raise VecmaskError(f"this policy tells agents apart: pass agent=, one of {self.roster.agents}.")
        return self.roster

    def _adapted(self, adapting: Pipeline, obs: Obs) -> Obs:
        """Return one observation or a batch in the policy's spaces."""
        if not self.adapter.leaves and isinstance(obs, dict) and dict in map(type, obs.values()):
            # EnvPool's backend joins nested keys so.
            obs = {"_".join(map(str, path)): leaf for path, leaf in nested.leaves(obs)}
        try:
            return adapting.observations(obs)[0]
        except (LookupError, TypeError, ValueError) as error:
            what = f"the observation is not one of {self.adapter.arguments[0]}, nor a batch of those"
            raise VecmaskError(f"{what}: {one_line(error)}") from error

    def _as_batch(self, obs: Obs) -> tuple[Obs, bool]:
        """Check the shapes, and return the observations as a batch, and whether they were one."""
        if self.n_stack == 1:
            of_any_size = self._player.as_batch(obs)
            if of_any_size is not None:
                return of_any_size
        parts = {}
        leading = set()
        for key in self.parts:
            if (key is None) == isinstance(obs, dict) or (key is not None and key not in obs):
                raise VecmaskError(f"the observation lacks the parts of {self._observation_space}.")
            part = np.asarray(obs if key is None else obs[key])
            if self._frame_shapes[key] == [(1,)] and part.ndim <= 1 and part.shape != (1,):
                part = part[..., None]  # A scalar of EnvPool's.
            shape = self._frame_shape(key, part)
            leading.add(part.shape[: part.ndim - len(shape)])
            parts[key] = part.reshape(-1, *shape)
        counts = {shape[0] if shape else 1 for shape in leading}
        if len(counts) > 1:
            raise VecmaskError(f"the observation's parts have different numbers of rows: {sorted(counts)}.")
        return parts.get(None, parts), () not in leading

    def _frame_shape(self, key: Any, part: np.ndarray) -> tuple[int, ...]:
        """Return the shape of one frame, of which this part is one or a batch."""
        shapes = self._frame_shapes[key]
        for shape in shapes:
            if shape in (part.shape, part.shape[1:]):
                return shape
        raise VecmaskError(
            f"the observation{[key] if key else ''} has the shape {part.shape}; "
            f"expected {shapes[0]}, or a batch of those. Apply the run's env_wrapper first."
        )

    def _padded_masks(self, masks: Any, roster: AgentSpaces, agent: Any) -> np.ndarray:
        """Return one agent's masks as flags of the space that all the agents share."""
        if masks is None:
            return roster.mask(agent, None)
        array = as_array(masks)
        is_padded = array is not None and array.shape[-1:] == (MaskLayout(roster.action_space).width,)
        space = roster.action_space if is_padded else roster.action_spaces[agent]
        flags = checked_masks(masks, space, None, self._player.mask_format)
        return roster.mask(agent, flags)

    def _checked_masks(self, masks: Any, obs: Obs, count: int) -> Any:
        if masks is None:
            if self.takes_masks:
                raise missing_masks(self._player.name)
            return None
        if not self.takes_masks:
            what = f"this {self._player.name} was trained without action masks, and cannot obey them"
            raise MaskError(f"{what}: leave out action_masks.")
        return one_for_each(self._player.masks_for(obs, masks, self.adapter.layout), count)


def _player_of(model: "BaseAlgorithm") -> "ModelPlayer":
    from vecmask.algos.model_player import ModelPlayer

    return ModelPlayer(model)


def _as_asked(answer: np.ndarray, batch: _Batch, agent: Any) -> np.ndarray:
    """Return the model's answer without an agent's padding, and for one observation without the batch."""
    if batch.roster is not None and batch.roster.has_unequal_choices and answer.ndim > 1:
        answer = answer[:, : MaskLayout(batch.roster.action_spaces[agent]).width]
    if batch.was_a_batch:
        return answer
    return answer[0]
