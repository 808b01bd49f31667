"""Why a run is finished before its last step."""

import math
from collections.abc import Sequence
from types import SimpleNamespace

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, StopTrainingOnNoModelImprovement

from vecmask.config.run_config import RunConfig
from vecmask.errors import counted
from vecmask.evaluation.statistics import spell


class StopConditions:
    """`stop_at`, `stop_patience`, `time_limit`, and SB3's callbacks that follow an evaluation."""

    def __init__(self, config: RunConfig, callbacks: Sequence[BaseCallback]) -> None:
        self._config, self._callbacks = config, callbacks
        self._scores: list[float] = []
        self._best_reward = -math.inf

    def begin(self, model: BaseAlgorithm) -> None:
        for callback in self._callbacks:
            callback.init_callback(model)

    def after_evaluation(self, score: float, mean_reward: float) -> str | None:
        """The reason to stop, if there is one. `score` is the objective's mean."""
        config, objective = self._config, self._config.objective
        self._scores.append(-math.inf if math.isnan(score) else objective.sign * score)
        best, self._best_reward = max(self._scores), max(self._best_reward, mean_reward)
        if (target := config.get("stop_at")) is not None and self._scores[-1] >= objective.sign * target:
            return f"stop_at: {objective.measure} {spell(score)} has reached {target:g}"
        if (since := len(self._scores) - 1 - self._scores.index(best)) >= config.get(
            "stop_patience", math.inf
        ):
            return f"stop_patience: no better {objective.measure} in {counted(since, 'evaluation')}"
        for callback in self._callbacks:
            # A better model is one with a better objective. A threshold of reward is still one of reward.
            own = best if isinstance(callback, StopTrainingOnNoModelImprovement) else self._best_reward
            callback.parent = SimpleNamespace(best_mean_reward=own, last_mean_reward=mean_reward)  # type: ignore[assignment]
            if not callback.on_step():
                return f"callback: {type(callback).__name__}"
        return None

    def after(self, seconds: float) -> str | None:
        """`seconds` are the run's, over all its starts."""
        limit = self._config.get("time_limit", math.inf)
        return f"time_limit: {limit:g} s have passed" if seconds >= limit else None
