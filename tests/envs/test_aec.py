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


@pytest.mark.slow
def test_an_opponent_at_a_dead_end_is_paid_once_for_its_last_move():
    flags = f"random --env {__name__}:Stalemate --n-episodes 2 --n-envs 1 -params on_empty_mask:end_episode"
    (player,) = json_of("evaluate", flags)[1]["players"]
    as_a = player["episodes"][0]
    assert (as_a["seat"], as_a["reward"], as_a["outcome"]) == ("a", 2, "win")
