"""`enjoy --opponent human`: a person at the terminal, as a player."""

import math
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from vecmask.boards import Board
from vecmask.display.output import say
from vecmask.display.scores import aligned
from vecmask.envs.players import Move, Player, Seat, at_random
from vecmask.errors import ConfigError
from vecmask.masks.discovery import KNOWN_NAMES
from vecmask.masks.layout import MaskLayout
from vecmask.nested import Obs, parts

HUMAN = "human"
_PIECES = "XO"
_ENDINGS = {"win": "You win.", "draw": "It is a draw.", "loss": "You lose."}


class Human(Player):
    """Shows the game as its seat may know it, and asks for moves. `q`, or the end of the input, is Ctrl-C.

    :param n_games: after so many it asks no more, though the env goes on to deal another
    """

    is_checked = False
    plays_in_workers = False
    watches = True

    def __init__(self, n_games: float = math.inf) -> None:
        self._games_left = n_games

    def begin(self, seat: Seat) -> Move:
        if self._games_left < 1e-6:
            return at_random(seat.action_space, seat.rng)
        layout = MaskLayout(seat.action_space)

        def move(obs: Obs, mask: np.ndarray | None) -> Any:
            flags = np.ones(layout.width, bool) if mask is None else mask
            _show(seat, obs, flags)
            for line in _legal_moves(seat, layout, flags):
                say(line)
            while True:
                say(f"Your move, as {seat.agent} (q quits):", "bold")
                answer = sys.stdin.readline()
                if not answer or answer.strip().lower() in ("q", "quit"):
                    raise KeyboardInterrupt
                action = _action_in(answer, layout, flags)
                if action is not None:
                    return action
                say(f"{answer.strip()!r} is not a legal move. Type one of the numbers above.", "yellow")

        return move

    def see_the_end(self, seat: Seat, obs: Obs, outcome: str) -> None:
        _show(seat, obs)
        say(_ENDINGS[outcome], "bold")
        self._games_left -= 1 / (len(seat.env.possible_agents) - 1)  # It has all the other seats.


def _action_in(answer: str, layout: MaskLayout, flags: np.ndarray) -> Any:
    """Return the action that has been typed as a number for each dimension, or None unless it is legal."""
    words = answer.replace(",", " ").split()
    if len(words) != len(layout.sizes) or not all(re.fullmatch(r"[+-]?\d{1,9}", word) for word in words):
        return None
    choices = np.array([list(map(int, words))]) - layout.starts
    if (
        (choices < 0).any()
        or (choices >= layout.sizes).any()
        or not layout.form_of_one(flags).allows(choices)[0]
    ):
        return None
    return layout.actions(choices)[0]


def _legal_moves(seat: Seat, layout: MaskLayout, flags: np.ndarray) -> Iterator[str]:
    for (low, high), start in zip(layout.spans, layout.starts, strict=True):
        moves = (np.flatnonzero(flags[low:high]) + start).tolist()
        names = [str(move) for move in moves]
        if hasattr(seat.env, "name_of"):
            names = [f"{move} ({seat.env.name_of(move)})" for move in moves]
        yield f"Legal moves: {', '.join(names)}"


def _lines_of(seat: Seat, obs: Obs, flags: np.ndarray | None) -> list[str]:
    """Return the game's own words, or a board of two players' stones, or else the observation as it is."""
    if hasattr(seat.env, "text_for"):
        return seat.env.text_for(seat.agent).splitlines()
    with suppress(ConfigError):
        board = Board.find(seat.env.observation_space(seat.agent), seat.action_space)
        planes = np.asarray(parts(obs)[board.key])
        if planes.ndim == 3 and board.n_features == len(_PIECES) + 1:
            cells = board.cells(planes[None] if board.key is None else {board.key: planes[None]})[0]
            if np.isin(cells, (0, 1)).all() and (cells.sum(1) == 1).all():
                return _picture_of(board, cells, flags)
    shown = {key: part for key, part in parts(obs).items() if key not in KNOWN_NAMES}
    return [str(part) if key is None else f"{key}:\n{part}" for key, part in shown.items()]


def _picture_of(board: Board, cells: np.ndarray, flags: np.ndarray | None) -> list[str]:
    """An empty cell shows its action, if the legal ones are plainly the empty cells, row by row."""
    is_empty = cells[:, -1] == 1
    are_numbered = board.n_kinds == 1 and flags is not None and np.array_equal(flags[: len(cells)], is_empty)
    texts = []
    for number, cell in enumerate(cells):
        empty = str(number) if are_numbered else "."
        texts.append(empty if is_empty[number] else _PIECES[int(cell.argmax())])
    rows = np.reshape(texts, board.sides).tolist()
    if board.n_kinds == 0:
        rows.append([str(column) for column in range(board.sides[1])])
    return [*aligned(rows), "X is the first plane of your observation, and O the second."]


def _show(seat: Seat, obs: Obs, flags: np.ndarray | None = None) -> None:
    say()
    for line in _lines_of(seat, obs, flags):
        say(line)
