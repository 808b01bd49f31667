"""`BoardPolicy`, on each way in which actions lie on a board."""

import copy

import numpy as np
import onnxruntime
import pytest
import torch

import vecmask
from tests.helpers import check, finish, json_of, record_of, text_of
from tests.multiplayer.marks import Marks

CASES = [{}, {"layout": "columns", "extras": 1}, {"layout": "kinds", "channels_first": True, "extras": 2}]


@pytest.mark.parametrize("arguments", CASES)
def test_the_compiled_update_leaves_the_weights_that_autograd_does(arguments):
    model = vecmask.MaskablePPO(
        "BoardPolicy",
        Marks(**arguments),
        n_steps=96,
        batch_size=48,
        n_epochs=2,
        ent_coef=0.1,
        seed=0,
        policy_kwargs={"activation_fn": torch.nn.Tanh},
    )
    model.learn(96)
    assert model.learner[0] == "fused"
    model.collect_rollouts(model.env, model._init_callback(None), model.rollout_buffer, 96)
    before = copy.deepcopy(model.get_parameters())
    start = model.policy.parameters_to_vector()
    results = []
    for is_fused in (True, False):
        model.set_parameters(copy.deepcopy(before))
        if not is_fused:
            model.policy.register_forward_hook(lambda *_: None)
            assert model.learner[0] == "torch"
        np.random.seed(0)
        model.train()
        results.append(model.policy.parameters_to_vector())
    assert abs(results[0] - start).max() > 1e-3
    assert results[0] == pytest.approx(results[1], abs=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [CASES[1], {"layout": "kinds first"}])
def test_it_learns_a_pattern_for_all_cells_and_exports(tmp_path, arguments):
    kwargs = [f"{key}:{value!r}" for key, value in arguments.items()]
    flags = (
        f"--algo ppo_mask --env {Marks.__module__}:Marks --seed 1 -n 6000 --vec-env dummy --eval-freq -1 -f",
        tmp_path,
    )
    folder = finish(*flags, "-params policy:BoardPolicy n_envs:8 batch_size:64 --env-kwargs", kwargs).path
    is_unusual = arguments.get("layout") == "kinds first"
    assert ("policy_kwargs" in record_of(folder)["config"]) == is_unusual
    agent, env = vecmask.load(folder), Marks(**arguments)
    session = onnxruntime.InferenceSession(vecmask.export(folder, tmp_path / "board.onnx"))
    earned = possible = 0
    for seed in range(60):
        obs, mask = env.reset(seed=seed)[0], env.action_masks()
        inputs = {
            "obs_board": obs["board"][None],
            "obs_phase": np.array([obs["phase"]]),
            "action_mask": mask[None],
        }
        action, probabilities, _ = session.run(None, inputs)
        assert probabilities[0] == pytest.approx(agent.probabilities(obs, mask), abs=1e-4)
        earned += env.step(agent.predict(obs, mask)[0])[1] + env.step(action[0])[1]
        possible += 2 * max(env.step(legal)[1] for legal in np.flatnonzero(mask))
    assert earned > 0.9 * possible


def test_preflight_suggests_it_for_a_board_and_refuses_it_for_anything_else():
    notes = "\n".join(check(f"--algo ppo_mask --env {Marks.__module__}:Marks --vec-env dummy").notes)
    assert ("policy:BoardPolicy" in notes, "SetPolicy" in notes) == (True, False)
    assert text_of(check("--algo ppo_mask --env Taxi-v4 -params policy:BoardPolicy").problems, "no-board")


@pytest.mark.slow
def test_tree_search_is_never_worse_than_its_policy_for_a_single_agent(tmp_path):
    flags = "--algo ppo_mask --env examples.queens:Queens --seed 1 -n 2048 --vec-env dummy --eval-freq -1 -f"
    folder = finish(flags, tmp_path, "-params policy:BoardPolicy").path
    players = json_of("evaluate", folder, "--search none mcts:20 --n-episodes 12 --n-envs 2")[1]["players"]
    greedy, searched = (np.array([episode["reward"] for episode in player["episodes"]]) for player in players)
    assert (searched >= greedy).all()
    assert searched.sum() >= greedy.sum() + 4
