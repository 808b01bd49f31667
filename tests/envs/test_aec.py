"""The returns of a turn-based game that does not come to its regular end."""

import pytest

from tests.helpers import json_of

games = pytest.importorskip("tests.games")


class Stalemate(games.Script):
    """Each move pays the mover 1. After three moves, b has none that is legal."""

    def __init__(self):
        super().__init__("ababab")

    def observe(self, agent):
        obs = super().observe(agent)
        if self.moves == 3:
            obs["action_mask"][:] = 0
        return obs


def first_legal(obs, mask):
    return mask.argmax()


@pytest.mark.slow
def test_an_opponent_at_a_dead_end_is_paid_once_for_its_last_move():
    flags = f"random --env {__name__}:Stalemate --n-episodes 2 --n-envs 1 -params on_empty_mask:end_episode"
    (player,) = json_of("evaluate", flags)[1]["players"]
    as_a = player["episodes"][0]
    assert (as_a["seat"], as_a["reward"], as_a["outcome"]) == ("a", 2, "win")


@pytest.mark.slow
def test_a_game_in_which_our_own_seat_is_at_a_dead_end_has_its_outcome():
    flags = f"--env {__name__}:Stalemate --n-episodes 2 --n-envs 1 -params on_empty_mask:end_episode"
    (player,) = json_of("evaluate", "random", flags)[1]["players"]
    as_b = player["episodes"][1]
    assert (as_b["seat"], as_b["reward"], as_b["outcome"]) == ("b", 1, "loss")
    (match,) = json_of("evaluate", f"random {__name__}.first_legal --tournament", flags)[1]["matches"]
    assert (match["wins"], match["draws"], match["losses"]) == (1, 0, 1)
