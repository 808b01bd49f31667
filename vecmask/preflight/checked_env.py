"""The probe's checks that need a single env at hand, because a backend's buffers would hide the fault."""

import copy
import inspect
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gymnasium as gym

from vecmask.config.references import Component, Ref, load_refs
from vecmask.envs.pettingzoo.adapter import PettingZooToGym
from vecmask.envs.pettingzoo.parallel import ParallelToGym
from vecmask.envs.recipe import EnvRecipe, UnexpectedApi
from vecmask.envs.wrappers import layers, owner_of
from vecmask.errors import ConfigError, Problem, with_source_line
from vecmask.masks.layout import has_choices
from vecmask.masks.options import MaskOptions
from vecmask.preflight import arguments, env_api
from vecmask.preflight.replay import SEED, Recorder

_FIX = "Fix the setting, or the code."


@dataclass(frozen=True)
class CheckedRecipe(EnvRecipe):
    """Makes `CheckedEnv`s, which it lists in `made`, and names the setting behind a failure.

    :param on_call: called before each call into an env
    """

    on_call: Callable[[], None] = field(default=lambda: None)
    may_be_nonfinite: bool = False
    made: "list[CheckedEnv]" = field(default_factory=list)

    def make(self, seed: int | None = None, monitor_file: Path | None = None) -> gym.Env:
        with _blaming("env_wrapper", "env_wrapper cannot be imported"):
            load_refs([wrapper.target for wrapper in self.wrappers])
        with self.making():
            recorder = Recorder(self.make_bare(), self.on_call)
        with _blaming("env_wrapper", "env_wrapper cannot be applied", self.wrappers, recorder):
            env = self.wrap(recorder)
        with _blaming("--env", f"the spaces of {self.source.target} cannot be read", env=env):
            self._check_spaces(env)
        self.made.append(CheckedEnv(env, self))
        return self.made[-1]

    def making(self) -> AbstractContextManager[None]:
        is_wrapped = self.wrappers and self.source.is_multi_agent  # A game's wrappers go on as it is made.
        suspects = {"env_kwargs": self.kwargs, "rank_kwarg": self.rank_kwarg, "env_wrapper": is_wrapped}
        where = next((key for key, is_set in suspects.items() if is_set), "--env")
        components = (self._maker, *(self.wrappers if is_wrapped else ()))
        return _blaming(where, f"{self.source.target} cannot be made", components)

    @property
    def _maker(self) -> Component:
        """The env's class or factory, with its arguments."""
        source = self.source
        live = source.live and source.live.factory
        target = live or Ref(source.target if source.is_path else source.entry_point)
        return Component(target, {**self.kwargs, **({self.rank_kwarg: self.rank} if self.rank_kwarg else {})})

    def _check_spaces(self, env: gym.Env) -> None:
        names = ("observation_space", "action_space")
        if lacking := [name for name in names if not hasattr(getattr(env, name, None), "shape")]:
            with suppress(Exception):
                env.close()
            fix = "Set both spaces in __init__, as Gymnasium spaces."
            if unset := [name for name in arguments.parameters_of(self._maker) if name not in self.kwargs]:
                fix += (
                    f" If it needs an argument for that, give --env-kwargs. {arguments.what_it_takes(unset)}"
                )
            what = f"{self.source.target} has no {' and no '.join(lacking)} once it is made."
            raise ConfigError(Problem("--env", what, fix))


@contextmanager
def _blaming(
    where: str, what: str, components: Iterable[Component] = (), env: gym.Env | None = None
) -> Iterator[None]:
    """:param components: what is made in the block"""
    try:
        yield
    except (ConfigError, UnexpectedApi):
        raise
    except (Exception, SystemExit) as error:
        if env is not None:
            with suppress(Exception):
                env.close()
        fix = next((advice for one in components for advice in arguments.advice_on(error, one)), _FIX)
        raise ConfigError(Problem(where, f"{what}: {with_source_line(error)}", fix)) from None


def _kept(space: gym.Space) -> gym.Space | None:
    """Return a copy that the env cannot change in place. None if spaces of its class cannot be compared."""
    with suppress(Exception):
        kept = copy.deepcopy(space)
        if kept == space:
            return kept
    return None


class CheckedEnv(gym.Wrapper):
    """Raises EnvApiError if `reset` or `step` returns the wrong thing.

    `warnings` has one if the env changes its action space.
    """

    def __init__(self, env: gym.Env, recipe: CheckedRecipe) -> None:
        super().__init__(env)
        limits = [getattr(layer, "_max_episode_steps", None) for layer in layers(env)]
        self.max_episode_steps = min(filter(None, limits), default=None)
        self._recipe = recipe
        self.warnings: list[Problem] = []
        self._first_action_spaces = {
            name: _kept(space) for name, space in self._action_spaces(only_present=False).items()
        }

    def reset(self, **kwargs: Any) -> Any:
        return self._checked("reset", **kwargs)

    def step(self, action: Any) -> Any:
        return self._checked("step", action)

    def _checked(self, method: str, *args: Any, **kwargs: Any) -> Any:
        bare = self.unwrapped
        try:
            result = getattr(self.env, method)(*args, **kwargs)
        except Exception as error:
            # Gymnasium's wrappers choke on a wrong tuple in words of their own. Look at the tuple itself.
            if all(
                frame.f_locals.get("self") is not bare for frame, _ in traceback.walk_tb(error.__traceback__)
            ):
                results = []
                with suppress(Exception):
                    results.append(getattr(bare, method)(*args, **kwargs))
                for result in results:
                    env_api.check_form(method, result)
            raise
        env_api.check_form(method, result)
        if not self.warnings:
            self._compare_action_spaces(method)
        if isinstance(bare, ParallelToGym):
            for agent, obs, space in bare.present_observations():
                env_api.check_observation(f"for {agent}, {method}", obs, space, self._recipe.may_be_nonfinite)
        else:
            env_api.check_observation(
                method, result[0], self.observation_space, self._recipe.may_be_nonfinite
            )
        return result

    def _action_spaces(self, only_present: bool) -> dict[str, gym.Space]:
        """Return the env's action space, or each agent's, under its name for a message."""
        bare = self.unwrapped
        if not isinstance(bare, PettingZooToGym):
            return {"action_space": self.env.action_space}
        agents = bare.game.agents if only_present else bare.agent_spaces[1]
        return {f"action_space({agent!r})": bare.game.action_space(agent) for agent in agents}

    def _compare_action_spaces(self, method: str) -> None:
        for name, space in self._action_spaces(only_present=True).items():
            first = self._first_action_spaces.get(name)
            if first is None or space == first:
                continue
            what = (
                f"{method}() changed the env's {name} from {first} to {space}, and a policy keeps the first."
            )
            if has_choices(first):
                fix = "To forbid actions, keep the space and give a mask: add an action_masks() method."
            else:
                fix = (
                    "Leave the space as it is, and scale or clip the action in step(). Masks are for choices."
                )
            self.warnings.append(Problem("--env", " ".join(what.split()), fix))
            return

    def advice_on(self, error: BaseException) -> str:
        """The likely fix for an exception of the env's."""
        if isinstance(error, KeyError) and set(error.args) & set(
            self._recipe.monitor_kwargs.get("info_keywords", ())
        ):
            return "Put that key in the episode's last info, or take it out of monitor_kwargs."
        if self.warnings:
            return f"Before that, {self.warnings[0].what} {self.warnings[0].fix}"
        if isinstance(self.unwrapped, ParallelToGym):
            return "Check it with pettingzoo.test.parallel_api_test."
        try:
            for layer in layers(self.env):
                inspect.signature(layer.reset).bind(seed=SEED, options=None)
        except TypeError:
            return "Define it as reset(self, *, seed=None, options=None), returning (observation, info)."
        return "Fix the env."

    def wrappers_above(self, mask: MaskOptions) -> Iterator[Problem]:
        """A warning for each wrapper that changes the actions on their way to the layer that masks them."""
        owner = owner_of(self.env, mask.name) if mask.origin == "env" else None
        for layer in layers(self.env) if owner is not None else ():
            if layer is owner:
                return
            if isinstance(layer, gym.ActionWrapper):
                what = f"{type(layer).__name__} changes actions, above the mask {mask.label}."
                fix = "If it renumbers them, give the wrapper an action_masks() of its own."
                yield Problem("env_wrapper", what, fix)
