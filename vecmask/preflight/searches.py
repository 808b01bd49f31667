"""What a search needs of its flags and of a Plan's envs, as far as that shows before any is made."""

from collections.abc import Iterator, Sequence

from vecmask.config.plan import Plan
from vecmask.config.settings import SELF
from vecmask.errors import ConfigError, Problem
from vecmask.play.search import DEFAULT_METHOD, MCTS, NONE, Method, check_seconds


def methods_named(names: Sequence[str], seconds: float | None) -> list[Method]:
    """Return those of `--search`. `--search-seconds` alone means the default one."""
    if not names:
        names = [NONE if seconds is None else DEFAULT_METHOD]
    methods = list(dict.fromkeys(Method.named(name, "--search") for name in names))
    check_seconds(seconds, methods, "--search-seconds")
    return methods


def check_can_be_searched(plan: Plan, method: Method, opponents: Sequence[str]) -> None:
    for what, fix in _obstacles(plan, method, opponents):
        raise ConfigError(Problem("--search", what, fix, code="cannot-search"))


def _obstacles(plan: Plan, method: Method, opponents: Sequence[str]) -> Iterator[tuple[str, str]]:
    env = plan.config.env
    if plan.env.is_vectorised:
        yield f"needs single envs, and {env} on {plan.vec_env} is a whole batch.", "Use a Gymnasium env."
    if plan.env.shares_policy:
        yield f"picks one agent's moves, and in {env} several act at once.", "Leave the flag out."
    if str(plan.env_mask[0]).startswith("batch:"):
        yield "needs each env's own mask, and action_mask is a function of the batch.", "Use fn:pkg.name."
    if plan.env.has_opponents and not plan.has_perfect_information:
        what = f"copies the game, and so would see whatever {env} hides, such as the other hands."
        yield what, "If it hides nothing, set perfect_information: true."
    remembers = plan.config.algorithm.recurrent or (plan.config.params.frame_stack or 1) > 1
    if plan.env.has_opponents and method.kind == MCTS and remembers:
        yield "has the policy play every seat, and an LSTM or a frame stack remembers one.", "Use rollout:K."
    if plan.env.has_opponents and SELF in opponents:
        yield "cannot play with copies of itself.", "Name the other seats' player with --opponent."
