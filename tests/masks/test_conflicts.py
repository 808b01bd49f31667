"""An env with several sources of its mask."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from sb3_contrib.common.wrappers import ActionMasker

import vecmask
from tests.helpers import SMALL, check, enjoy, finish, record_of, text_of, train
from tests.policies.envs import Pairs
from vecmask import MaskedDummyVecEnv, MaskError
from vecmask.vec.stack import build_stack

envs = pytest.importorskip("tests.masks.envs")

TWO = ("info/action_mask/flags", "obs/legal_action_mask/floats")
BOTH_NAMED = "set action_mask to info:action_mask or obs:legal_action_mask"
SHORT = f"--eval-freq -1 -params n_envs:1 {SMALL}"


def play(venv, steps):
    """Always the last card that the mask allows. The env raises if that is not legal."""
    venv.reset()
    for _ in range(steps):
        masks = venv.action_masks()
        venv.step((masks * np.arange(1, masks.shape[1] + 1)).argmax(axis=1))
    return venv


def cards(*sources, **kwargs):
    return MaskedDummyVecEnv([partial(envs.Cards, sources, **kwargs)])


@pytest.mark.parametrize("kind", envs.KINDS)
@pytest.mark.slow
def test_sources_that_part_after_the_first_step_are_refused_until_one_is_named(kind):
    flags = envs.flags_for(kind, sources=TWO, wrong="legal_action_mask")
    said = text_of(check(flags).problems)
    assert "Only obs:legal_action_mask allows action 1." in said
    assert BOTH_NAMED in said
    assert check(flags, "-params action_mask:info:action_mask").problems == []


@pytest.mark.slow
@pytest.mark.parametrize("kind", envs.KINDS)
def test_sources_that_part_once_in_a_later_episode_stop_the_run(kind, tmp_path):
    episode = 500 if kind == "parallel" else 90  # Preflight plays those longer, to compare their rewards.
    flags = envs.flags_for(kind, sources=TWO, wrong="action_mask", wrong_at=(episode, 2))
    outcome = train(flags, "-n 20000 -f", tmp_path, SHORT)
    assert isinstance(outcome.error, MaskError)
    assert BOTH_NAMED in str(outcome.error)


@pytest.mark.slow
def test_a_run_that_a_conflict_stopped_goes_on_once_its_source_is_named(tmp_path):
    flags = envs.flags_for("single", sources=TWO, wrong="legal_action_mask", wrong_at=(90, 2))
    words = flags, "-n 800 --vec-env subproc -f", tmp_path, SHORT
    stopped = train(*words)
    assert BOTH_NAMED in str(stopped.error)
    assert finish(*words, "action_mask:info:action_mask --resume") == stopped.folder
    assert record_of(stopped.folder.path)["num_timesteps"] >= 800


@pytest.mark.slow
def test_a_stored_game_that_was_only_warned_of_its_conflict_still_plays(tmp_path, capsys):
    folder = finish(envs.flags_for("parallel", sources=TWO), "-n 64 -f", tmp_path, SHORT)
    warning = '{"where": "--env", "what": "... Name the right one with action_mask.", "fix": ""}'
    record = folder.record.read_text().replace('"warnings": []', f'"warnings": [{warning}]')
    folder.record.write_text(record.replace('"format_version": 2', '"format_version": 1'))
    said = enjoy(capsys, folder.path, "--no-render -n 20 --env-kwargs", ["wrong:'legal_action_mask'"])
    assert "Illegal actions: 0" in said


@pytest.mark.parametrize(
    "rival", ["info/legal_action_mask/board", "attribute/legal_actions/indices", "obs/action_mask/floats"]
)
def test_a_source_that_lies_ready_is_compared_at_every_step(rival):
    name = rival.split("/")[1]
    venv = cards("method/get_action_mask/flags", rival, wrong=name, wrong_at=(2, 333), length=400)
    with pytest.raises(MaskError, match=rf"step 1133 \(step 333 .*get_action_mask gave .*:{name} gave"):
        play(venv, 1200)


def test_a_source_under_a_wrapper_that_flattens_it_is_compared_too():
    env = gym.wrappers.FlattenObservation(envs.Cards(TWO, "legal_action_mask", (30, 1)))
    with pytest.raises(MaskError, match=BOTH_NAMED):
        play(MaskedDummyVecEnv([lambda: env]), 200)


def test_the_env_of_a_batch_whose_sources_part_is_named(closing):
    venv = closing(build_stack(check(envs.flags_for("batch", sources=TWO)).plan, 3, 0))
    play(venv, 20).unwrapped.backend.env.envs[2].wrong = "legal_action_mask"
    with pytest.raises(MaskError, match=BOTH_NAMED) as raised:
        play(venv, 4)
    assert raised.value.env_index == 2


@pytest.mark.slow
def test_the_agents_of_a_multi_agent_vec_env_are_refused_too(closing):
    venv = closing(vecmask.MultiAgentVecEnv([partial(envs.Table, sources=TWO, wrong="action_mask")]))
    venv.reset()
    with pytest.raises(MaskError, match=f"info:action_mask of a gave .*{BOTH_NAMED}"):
        venv.step({"a": [5], "b": [5]})


def test_a_second_method_is_seldom_called_and_is_caught_all_the_same():
    venv = cards("info/action_mask/flags", "method/get_legal_actions/indices", length=16, wrong_at=(None, 7))
    env = play(venv, 300).envs[0]
    env.calls = 0
    play(venv, 1600)
    assert 50 < env.calls < 200
    env.wrong = "get_legal_actions"
    with pytest.raises(MaskError, match="but env:get_legal_actions gave"):
        play(venv, 3000)


def test_a_single_source_is_asked_once_for_each_mask():
    venv = play(cards("method/get_action_mask/flags", length=1000), 20)
    venv.envs[0].calls = 0
    play(venv, 100)
    assert venv.envs[0].calls == 101


class SaysMoreLater(envs.Cards):
    """Its attribute is what the instance allows at all. Only a step's info has the mask of the moment."""

    action_mask = np.ones(6, bool)

    def reset(self, **kwargs):
        return super().reset(**kwargs)[0], {}


def test_a_source_that_shows_only_after_a_step_is_compared():
    with pytest.raises(MaskError, match=r"step 1: the mask env:action_mask gave .* but info:action_mask"):
        play(MaskedDummyVecEnv([SaysMoreLater]), 3)


@pytest.mark.parametrize(
    "other",
    [
        "info/legal_actions/indices",
        "info/legal_action_mask/indices",
        "info/legal_action_mask/counts",
        "info/legal_action_mask/logits",
        "method/get_valid_actions/set",
        "attribute/valid_actions/catalogue",
        "obs/action_mask/board",
    ],
)
def test_another_spelling_of_the_same_mask_is_no_conflict(other):
    venv = play(cards("info/action_mask/flags", other), 50)
    assert venv.mask_options.label == "info:action_mask"


@pytest.mark.parametrize("kind", envs.KINDS)
@pytest.mark.slow
def test_sources_need_not_agree_at_the_last_step(kind):
    flags = envs.flags_for(kind, sources=TWO, wrong="legal_action_mask", wrong_at=(None, 4))
    assert check(flags, "--algo dqn_mask").problems == []  # It needs that step's mask too.


class KeepsItsMask(envs.Cards):
    """Its attribute is out of date until its method is called."""

    def __init__(self, method, attribute, sources):
        super().__init__(sources)
        self.attribute = attribute
        setattr(self, attribute, self.legal())
        setattr(self, method, self.refresh)

    def refresh(self):
        setattr(self, self.attribute, self.legal())
        return self.legal()


@pytest.mark.parametrize(
    ("method", "attribute", "sources", "label"),
    [
        ("get_action_mask", "action_mask", (), "env:get_action_mask"),
        ("get_legal_actions", "action_mask", (), "env:get_legal_actions"),
        ("get_legal_actions", "legal_actions", ("info/action_mask/flags",), "info:action_mask"),
    ],
)
def test_an_attribute_that_a_method_refreshes_is_neither_played_nor_a_conflict(
    method, attribute, sources, label
):
    venv = play(MaskedDummyVecEnv([partial(KeepsItsMask, method, attribute, sources)]), 400)
    assert venv.mask_options.label == label
    assert venv.action_masks()[0].tolist() == venv.envs[0].legal().tolist()


def test_a_change_between_two_steps_is_no_conflict():
    venv = play(cards("method/get_action_mask/flags", "attribute/action_mask/flags"), 1)
    venv.set_attr("steps", 3)
    assert venv.action_masks()[0].tolist() == [1, 1, 1, 0, 1, 1]


def test_the_method_action_masks_may_narrow_the_envs_own_mask():
    venv = MaskedDummyVecEnv([lambda: ActionMasker(gym.make("Taxi-v4"), lambda env: np.arange(6) == 0)])
    assert play(venv, 20).action_masks().sum() == 1


@pytest.mark.slow
def test_a_batch_of_taxis_whose_method_needs_a_state_has_its_mask_in_the_info():
    plan = check("--algo ppo_mask --env tests.masks.envs:taxis --vec-env native").plan
    assert plan.action_mask == "info:action_mask"


class AlsoPairs(Pairs):
    """Its list of combinations stands beside a table, or beside a mask for each dimension."""

    def __init__(self, mask):
        super().__init__("combinations")
        self.mask = mask

    def _info(self):
        table = self.table()
        masks = {"table": table, "wrong": ~table, "rows": (table.any(axis=1), table.any(axis=0))}
        return super()._info() | {"action_mask": masks[self.mask]}

    def _observe(self):
        super()._observe()
        self.legal = {(0, 1), (1, 0), (2, 2)}
        return np.zeros(7, np.float32), self._info()


def test_combinations_are_held_against_a_table_and_against_a_mask_for_each_dimension():
    assert MaskedDummyVecEnv([partial(AlsoPairs, "table")]).action_masks().sum() == 3
    for mask in ("wrong", "rows"):
        with pytest.raises(MaskError, match=r"Only info:action_mask allows the combination \(0, 0\)"):
            MaskedDummyVecEnv([partial(AlsoPairs, mask)]).reset()


class Regrouped(gym.ActionWrapper):
    """Plays one of the first three cards, and has a mask of its own."""

    def __init__(self, env):
        super().__init__(env)
        self.action_space = spaces.Discrete(3)

    def action(self, action):
        return action

    def action_mask(self):
        return self.env.legal()[:3]


def test_a_mask_for_the_actions_below_a_wrapper_is_no_rival():
    venv = MaskedDummyVecEnv([lambda: Regrouped(envs.Cards(["info/action_mask/floats"]))])
    assert play(venv, 20).mask_options.label == "env:action_mask"
