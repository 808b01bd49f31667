"""An OpenSpiel game as a turn-based PettingZoo env: `--env open_spiel/leduc_poker`.

A player observes its information state where the game hides anything, and else the game's own observation.
shimmy's adapter gives only the observation, from which a poker player could not recall the bets.
"""

from typing import Any

import numpy as np
import pyspiel
from gymnasium import spaces
from pettingzoo import AECEnv

from vecmask.seeds import Stream, generator_for

_STATE = ("agents", "rewards", "_cumulative_rewards", "terminations", "truncations", "infos")


class OpenSpielGame(AECEnv):
    """An observation has the game's tensor, whose turn it is, and the mask. Chance moves inside `step`.

    :param render_mode: it draws nothing in any
    :param parameters: the game's own, such as `board_size`
    """

    def __init__(self, name: str, render_mode: str | None = None, **parameters: Any) -> None:
        super().__init__()
        game = pyspiel.load_game(name, parameters)
        if game.get_type().dynamics == pyspiel.GameType.Dynamics.SIMULTANEOUS:
            game = pyspiel.convert_to_turn_based(game)
        self._rules = game
        self.metadata = {"name": name}
        self.possible_agents = [f"player_{number}" for number in range(game.num_players())]
        kind = self.game_type
        hides = kind.information != pyspiel.GameType.Information.PERFECT_INFORMATION
        self._recalls = kind.provides_information_state_tensor and (
            hides or not kind.provides_observation_tensor
        )
        if self._recalls:
            shape = game.information_state_tensor_shape()
        elif kind.provides_observation_tensor:
            shape = game.observation_tensor_shape()
        else:
            raise ValueError(f"{name} describes its states only in words")
        n_actions = game.num_distinct_actions()
        self._observation_space = spaces.Dict(
            observation=spaces.Box(-np.inf, np.inf, tuple(shape)),
            player=spaces.MultiBinary(game.num_players()),
            action_mask=spaces.MultiBinary(n_actions),
        )
        self._action_space = spaces.Discrete(n_actions)
        self._rng = generator_for(Stream.CHANCE_MOVES, None)

    @property
    def game_type(self) -> Any:
        return self._rules.get_type()

    def observation_space(self, agent: str) -> spaces.Space:
        return self._observation_space

    def action_space(self, agent: str) -> spaces.Space:
        return self._action_space

    def reset(self, seed: int | None = None, options: Any = None) -> None:
        if seed is not None:
            self._rng = generator_for(Stream.CHANCE_MOVES, seed)
        self.position = self._rules.new_initial_state()
        self.agents = list(self.possible_agents)
        self._returns = [0.0] * len(self.agents)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0.0)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos: dict[str, dict[str, Any]] = {agent: {} for agent in self.agents}
        self.agent_selection = self.agents[0]
        self._go_on()

    def step(self, action: Any) -> None:
        if self.terminations[self.agent_selection]:
            self._was_dead_step(action)
            return
        if action not in self.position.legal_actions():  # OpenSpiel does not always check.
            raise ValueError(f"{action} is not a legal move. Train with a masked algorithm")
        self._cumulative_rewards[self.agent_selection] = 0.0
        self.position.apply_action(int(action))
        self._go_on()

    def _go_on(self) -> None:
        """Let chance move, pay the players, and find whose turn it is."""
        position = self.position
        while position.is_chance_node():
            outcomes, chances = zip(*position.chance_outcomes(), strict=True)
            place = int(np.searchsorted(np.cumsum(chances), self._rng.random() * sum(chances)))
            position.apply_action(outcomes[min(place, len(outcomes) - 1)])
        returns = position.returns()
        earned = zip(self.agents, returns, self._returns, strict=True)
        self.rewards = {agent: now - before for agent, now, before in earned}
        self._returns = returns
        self._accumulate_rewards()
        self.terminations = dict.fromkeys(self.agents, position.is_terminal())
        if not position.is_terminal():
            self.agent_selection = self.agents[position.current_player()]

    def observe(self, agent: str) -> dict[str, np.ndarray]:
        return self.observation_at(self.position, self.possible_agents.index(agent))

    def observation_at(self, position: Any, player: int) -> dict[str, np.ndarray]:
        """Return what a player observes in any of OpenSpiel's states of this game."""
        if self._recalls:
            tensor = position.information_state_tensor(player)
        else:
            tensor = position.observation_tensor(player)
        one_hot = np.zeros(len(self.possible_agents), np.int8)
        one_hot[player] = 1
        mask = np.zeros(self._action_space.n, np.int8)
        mask[position.legal_actions(player)] = 1
        shape = self._observation_space["observation"].shape or ()
        return {
            "observation": np.array(tensor, np.float32).reshape(shape),
            "player": one_hot,
            "action_mask": mask,
        }

    # For a person who plays it

    def text_for(self, agent: str) -> str:
        """Return what that player may know, in words."""
        player = self.possible_agents.index(agent)
        if self._recalls or not self.game_type.provides_observation_string:
            return self.position.information_state_string(player)
        return self.position.observation_string(player)

    def name_of(self, action: int) -> str:
        return self.position.action_to_string(action)

    # For a search

    def get_state(self) -> Any:
        return (
            self.position.clone(),
            self._returns,
            self.agent_selection,
            [getattr(self, name).copy() for name in _STATE],
        )

    def set_state(self, state: Any) -> None:
        position, self._returns, self.agent_selection, tables = state
        self.position = position.clone()
        for name, table in zip(_STATE, tables, strict=True):
            setattr(self, name, table.copy())

    def close(self) -> None:
        """It holds nothing to let go of."""
