"""Reference opponents for board games, which work on OpenSpiel's states.

They play PettingZoo's Connect Four, and any `open_spiel/` game of two players who take turns:

    vecmask evaluate RUN --opponent benchmarks.opponents.four_plies
"""

import numpy as np
import pyspiel

from vecmask.envs.players import Player


def position_of(obs, seat):
    """The game as one of OpenSpiel's states."""
    if hasattr(seat.env, "position"):
        return seat.env.position.clone()
    planes = obs["observation"][::-1]
    mover, other = "ox" if planes.sum() % 2 else "xo"
    board = np.select([planes[..., 0] == 1, planes[..., 1] == 1], [mover, other], ".")
    state = {"board": board.tolist(), "current_player": mover, "is_terminal": False, "winner": ""}
    return pyspiel.load_game("connect_four").new_initial_state(state)


def worth(position, player, plies, low=-np.inf, high=np.inf):
    """Minimax with cut-offs and no heuristic. A sooner win counts for more."""
    if position.is_terminal():
        return position.player_return(player) * (1 + plies)
    if plies == 0:
        return 0
    is_ours = position.current_player() == player
    for action in position.legal_actions():
        value = worth(position.child(action), player, plies - 1, low, high)
        if is_ours:
            low = max(low, value)
        else:
            high = min(high, value)
        if low >= high:
            break
    return low if is_ours else high


class LookAhead(Player):
    """Sees every win and loss within so many plies, and picks at random among the best moves."""

    needs_env = True
    may_keep_state = False

    def __init__(self, plies):
        self.plies = plies

    def begin(self, seat):
        def move(obs, mask):
            position = position_of(obs, seat)
            actions = position.legal_actions()
            player = position.current_player()
            values = np.array([worth(position.child(action), player, self.plies - 1) for action in actions])
            return actions[seat.rng.choice(np.flatnonzero(values == values.max()))]

        return move


class OneAhead(LookAhead):
    """In Connect Four, takes each win and blocks each loss that is one move away, or plays at random."""

    def begin(self, seat):
        def move(obs, mask):
            position = position_of(obs, seat)
            actions = position.legal_actions()
            wins = [action for action in actions if position.child(action).is_terminal()]
            threats = [
                threat
                for threat in actions
                for action in actions
                if not wins and action != threat and position.child(action).child(threat).is_terminal()
            ]
            return (wins or threats or [seat.rng.choice(actions)])[0]

        return move


class Mcts(Player):
    """OpenSpiel's own: UCT with c = 2, one random rollout for a leaf, and its solver."""

    needs_env = True
    may_keep_state = False

    def __init__(self, simulations):
        self.simulations = simulations

    def begin(self, seat):
        def move(obs, mask):
            position = position_of(obs, seat)
            seed = int(seat.rng.integers(2**31))
            evaluator = pyspiel.RandomRolloutEvaluator(1, seed)
            bot = pyspiel.MCTSBot(
                position.get_game(), evaluator, 2.0, self.simulations, 1000, True, seed, False
            )
            return bot.step(position)

        return move


one_ahead = OneAhead(1)
two_plies = LookAhead(2)
four_plies = LookAhead(4)
mcts_100 = Mcts(100)
mcts_1000 = Mcts(1000)
