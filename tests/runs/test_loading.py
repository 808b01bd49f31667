import numpy as np
import pytest

import vecmask
from tests.helpers import SMALL, finish
from vecmask import MaskError, VecmaskError
from vecmask.envs.recipe import EnvRecipe
from vecmask.nested import take
from vecmask.preflight.stages import plan_to_play
from vecmask.run.loading import open_with_envs
from vecmask.run.run import locate_run


@pytest.mark.parametrize(
    "flags",
    [
        "--algo ppo_lstm_mask --env tests.toys:Doors -params normalize:True frame_stack:3",
        "--algo ppo_mask --env tests.toys:pictures -params frame_stack:2",
        "--algo ppo_mask --env tests.toys:Doors --env-kwargs publish:obs name:items -params "
        "action_mask:obs:items action_mask_format:flags frame_stack:2 normalize:True",
        "--algo ppo_mask --env tests.toys:Doors -params frame_stack:2 "
        "vec_env_wrapper:stable_baselines3.common.vec_env.VecNormalize",
    ],
)
@pytest.mark.slow
def test_raw_observations_give_the_actions_of_the_runs_own_stack(tmp_path, closing, flags):
    folder = finish(
        flags, SMALL, "learning_rate:0.03 n_envs:2 -n 128 --vec-env dummy --eval-freq -1 -f", tmp_path
    )
    run, path = locate_run(folder.path)
    plan, agent = plan_to_play(run.config_to_play(2, {}, ())), vecmask.load(folder.path)
    model, stack = open_with_envs(run, plan, path, seed=0)
    raw = vecmask.MaskedDummyVecEnv([EnvRecipe.of(plan.config, plan.env).make] * 2, action_mask="none")
    raw.seed(0)
    stacked, obs, starts = closing(stack).reset(), raw.reset(), np.ones(2, bool)
    state = alone = hidden = None
    for _ in range(30):
        masks = stack.action_masks()
        expected, hidden = model.predict(stacked, hidden, starts, True, masks)
        actions, state = agent.predict(obs, masks, state, starts)
        action, alone = agent.predict(take(obs, 0), masks[0], None if starts[0] else alone)
        assert (actions.tolist(), action) == (expected.tolist(), expected[0])
        stacked, (obs, _, starts, _) = stack.step(actions)[0], raw.step(actions)


@pytest.mark.slow
def test_a_missing_or_unfit_mask_or_observation_raises(tmp_path):
    job = "--algo ppo_mask --env Taxi-v4 -n 64 --vec-env dummy --eval-freq 32 --eval-episodes 1"
    folder = finish(job, "-params final_episodes:2", SMALL, "-f", tmp_path)
    agent = vecmask.load(folder.best_model)
    assert agent.predict(7, [0, 0, 0, 1, 0, 0]) == (3, None)
    for masks, said in (
        (None, "trained with action masks"),
        ([0] * 6, "all false"),
        ([1] * 5, "expected 6 flags"),
    ):
        with pytest.raises(MaskError, match=said):
            agent.predict(7, masks)
    with pytest.raises(VecmaskError, match="has the shape"):
        agent.predict(np.zeros((2, 3)), [1] * 6)
