"""Checks on evidence that a small run cannot give."""

import numpy as np

from vecmask.config.run_config import Objective
from vecmask.run.logs import Sample
from vecmask.training.symptoms import Evidence, Match, no_better_than_random


def test_a_small_lead_that_comes_and_goes_is_judged_only_at_the_end():
    def said(progress, *leads):
        noise = np.tile([-1.5, 1.5], 64)
        matches = [Match({"reward": noise + lead}, {"reward": 0 * noise}, Objective()) for lead in leads]
        return no_better_than_random(Evidence([Sample(0)] * 9, 10**6, progress, matches))

    assert not said(0.5, 0.5, 0.25, 0.25)
    assert "better earlier" in said(1, 0.5, 0.25, 0.25).fix
    assert "no better" in said(0.5, 0.1, 0.1, 0.1).what
    assert "worse" in said(0.5, 0.5, -1, -1).what
