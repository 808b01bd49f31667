"""The masks of one PettingZoo env's agents."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from vecmask.config.references import Ref
from vecmask.masks.batch import find_source
from vecmask.masks.decode import DECODERS
from vecmask.masks.discovery import MASK_FAULTS, SurveyFailed, ambiguous_format, formats_of
from vecmask.masks.layout import MASKABLE_SPACES, MaskLayout
from vecmask.masks.options import MaskOptions
from vecmask.masks.reader import EmptyMask, MaskDecoder
from vecmask.masks.sources import Absent


class AgentMasks:
    """Each agent's source is settled by its first observation.

    A method of the env, or a function of it, may take the agent too, or give a dict by agent.
    """

    def __init__(self, env: Any, options: MaskOptions) -> None:
        self._env, self._wanted = env, options
        self._decoders: dict[Any, MaskDecoder | None] = {}
        self.are_known_to_be_none = False
        self._functions: dict[str, Callable[[Any], Any]] = {}

    @property
    def label(self) -> str:
        return next((decoder.options.label for decoder in self._decoders.values() if decoder), "none")

    def read(
        self, agent: Any, obs: Any, info: Mapping[str, Any], as_it_is: bool = False
    ) -> np.ndarray | None:
        """None if the agent has no mask. An empty one follows `on_empty_mask`, unless `as_it_is`."""
        source = self._wanted
        try:
            if agent not in self._decoders:
                self._decoders[agent] = self._settle(agent, obs, info)
                has_met_all = len(self._decoders) == len(self._env.possible_agents)
                self.are_known_to_be_none = has_met_all and not any(self._decoders.values())
            if (decoder := self._decoders[agent]) is None:
                return None
            value = self._fetch(source := decoder.options, agent, obs, info)
            flags = DECODERS[source.format](value, decoder.layout) if as_it_is else decoder.decode(value)
        except (*MASK_FAULTS, EmptyMask) as fault:
            if isinstance(fault, EmptyMask) and source.on_empty == "end_episode":
                raise
            raise SurveyFailed(f"{source.label} of {agent}", fault) from None
        return np.frombuffer(flags, dtype=bool)

    def _settle(self, agent: Any, obs: Any, info: Mapping[str, Any]) -> MaskDecoder | None:
        space = self._env.action_space(agent)
        if not isinstance(space, MASKABLE_SPACES):
            return None
        layout = MaskLayout(space)
        source = find_source(self._wanted, layout, lambda named: [self._fetch(named, agent, obs, info)])
        if source.kind == "none":
            return None
        formats = formats_of(value := self._fetch(source, agent, obs, info), source, layout)
        if len(formats) > 1:
            raise ambiguous_format(value)
        return MaskDecoder(layout, replace(source, format=min(formats)))

    def _fetch(self, source: MaskOptions, agent: Any, obs: Any, info: Mapping[str, Any]) -> Any:
        if source.kind in ("obs", "info"):
            holder = obs if source.kind == "obs" else info
            if not isinstance(holder, Mapping) or source.name not in holder:
                raise Absent(f"is not in this agent's {source.kind}. Give it at reset and at each step.")
            return holder[source.name]
        if source.label not in self._functions:
            self._functions[source.label] = self._function(source)
        value = self._functions[source.label](agent)
        return value[agent] if isinstance(value, Mapping) else value

    def _function(self, source: MaskOptions) -> Callable[[Any], Any]:
        env, name = self._env, source.name
        if source.kind != "env":
            function = partial(source.source if callable(source.source) else Ref(name).load(), env)
        elif (owner := next((layer for layer in (env, env.unwrapped) if hasattr(layer, name)), None)) is None:
            raise Absent("is not a method or attribute of the env.")
        elif not callable(function := getattr(owner, name)):
            return lambda agent: getattr(owner, name)
        return function if inspect.signature(function).parameters else lambda agent: function()
