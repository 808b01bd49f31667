"""The example's shops: its readers of the public formats, and the schedules that it makes."""

import numpy as np
import pytest

from examples import shop, shop_instances

FILES = {
    "OR-Library": "# Two jobs\n2 2\n0 3 1 2\n1 4 0 1\n",
    "Taillard": "Jobs, machines\n 2 2 840612802 398197754 6 6\nTimes\n3 2\n4 1\nMachines\n1 2\n2 1\n",
    "Brandimarte": "\ufeff2\t2\t1.0\r\n2 1 1 3 1 2 2\r\n2 1 2 4 1 1 1\r\n\r\n",
}


@pytest.mark.parametrize("name", FILES)
def test_the_usual_formats_give_the_same_shop(name, tmp_path):
    (tmp_path / "shop.txt").write_bytes(FILES[name].encode())
    machines, times = shop_instances.read(tmp_path / "shop.txt")
    assert (machines[..., 0].tolist(), times[..., 0].tolist()) == ([[0, 1], [1, 0]], [[3, 2], [4, 1]])


@pytest.mark.parametrize("text", ["2 2\n0 3 1 2\n", "", "no numbers"])
def test_a_file_that_is_cut_short_is_named(text, tmp_path):
    (tmp_path / "shop.txt").write_text(text)
    with pytest.raises(ValueError, match=r"shop\.txt does not hold"):
        shop_instances.read(tmp_path / "shop.txt")


def play(env, rule, seed=0):
    obs, _ = env.reset(seed=seed)
    is_over = False
    while not is_over:
        obs, _, is_over, _, info = env.step(rule(obs, env.action_masks()))
    return info["makespan"]


@pytest.mark.slow
@pytest.mark.parametrize("make", [shop.Shop, shop.FlexibleShop])
def test_any_legal_play_gives_a_feasible_schedule_with_that_makespan(make):
    env, rng = make(), np.random.default_rng(0)
    for seed in range(10):
        makespan = play(env, lambda obs, mask: rng.choice(np.flatnonzero(mask)), seed)
        busy = set()
        for job, count in enumerate(env.shop.n_operations):
            end = 0
            for operation, (machine, start) in enumerate(env.schedule[job, :count]):
                assert start >= end
                end = (
                    start
                    + env.shop.times[job, operation][env.shop.machines[job, operation] == machine].item()
                )
                moments = {(machine, moment) for moment in range(start, end)}
                assert not moments & busy
                busy |= moments
        assert makespan == 1 + max(moment for _, moment in busy)


@pytest.mark.slow
def test_a_textbook_rule_has_its_published_makespan_on_taillards_first_instance():
    try:
        env = shop.Shop(instance="ta01")
    except ModuleNotFoundError:
        pytest.skip("job-shop-lib is not installed")
    assert play(env, shop.most_work) == 1491  # As in Corsini et al., 2024.
