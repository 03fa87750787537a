"""Learns which of a template's variables switch thinking and set its effort, and which levels of effort it has."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from banyan.chat.learning.trials import USER, Trials
from banyan.chat.template import Json

LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
# A template that writes any word into its prompt does not say which ones its model was trained on.
_USUAL_LEVELS = ("low", "medium", "high")
_USUAL_SWITCHES = {"enable_thinking": (True, False), "thinking": (True, False)}
_SWITCH_VALUES = ((True, False), ("enabled", "disabled"), ("on", "off"), ("thinking", "chat"))
_ABOUT_THINKING = re.compile("think|reason|effort")
_NEGATIVE = re.compile("(?:^|_)(?:no|disable|skip)_?(?:think|reason)")
_WORD_FOR_NONE = re.compile("[\"'](no_?think)[\"']")
_UNKNOWN_LEVEL = "trial_level"


@dataclass(frozen=True)
class Efforts:
    switches: Mapping[str, tuple[Any, Any]]  # each variable's values for on and for off
    levels: Mapping[str, Json]  # the variables that select each level, lowest first
    thinks_by_default: bool

    def variables(self, thinking: bool | None, effort: str | None, given: Json) -> Json:
        """The template variables for what a request asks. `given` holds those that it sets itself, which win."""
        if thinking is not None or effort is not None:
            thinking = self._switched(given, effort != "none" and thinking is not False)
        variables: Json = {}
        if thinking is not None:
            for name, (on, off) in {**_USUAL_SWITCHES, **self.switches}.items():
                variables[name] = on if thinking else off
            variables |= self._level_variables(thinking, effort)
        variables |= given
        if self.levels and given.get("reasoning_effort") in LEVELS:
            variables |= self._nearest(given["reasoning_effort"])
        return variables

    def with_defaults(self, variables: Json, defaults: Json) -> Json:
        """A request that sets one switch, or the effort, overrules the server's default for every other as well."""
        overruled: set[str] = set()
        switch_names = {*_USUAL_SWITCHES, *self.switches}
        level_names = {name for level in self.levels.values() for name in level}
        for names in switch_names, level_names:
            if not names.isdisjoint(variables):
                overruled |= names
        kept = {name: value for name, value in defaults.items() if name not in overruled}
        return self.variables(None, None, kept) | variables

    def thinks(self, variables: Json) -> bool:
        return self._switched(variables, self.thinks_by_default)

    def _switched(self, variables: Json, default: bool) -> bool:
        for name, (on, off) in {**_USUAL_SWITCHES, **self.switches}.items():
            if variables.get(name) in (on, off):
                return bool(variables[name] == on)
        return default

    def _level_variables(self, thinking: bool, effort: str | None) -> Json:
        if not self.switches and "none" in self.levels:  # the levels are the only switch
            if not thinking:
                effort = "none"
            elif effort is None and not self.thinks_by_default:
                effort = "medium"
        if effort is None or (effort == "none" and self.switches):
            return {}
        if effort in LEVELS and self.levels:
            return self._nearest(effort)
        return {"reasoning_effort": effort}

    def _nearest(self, effort: str) -> Json:
        """Of two levels that are equally near, the higher. Only "none" turns thinking off."""
        wanted = LEVELS.index(effort)
        offered = [level for level in reversed(list(self.levels)) if level != "none" or effort == "none"]
        nearest = min(offered or self.levels, key=lambda level: abs(LEVELS.index(level) - wanted))
        return self.levels[nearest]


def learn_efforts(trials: Trials) -> Efforts:
    names = [name for name in trials.template.variables if _ABOUT_THINKING.search(name)]
    flags = {level: name for name in names for level in LEVELS if name == f"{level}_effort"}
    switches = {}
    for name in names:
        values = None if name in flags.values() else _switch(trials, name)
        if values:
            switches[name] = values
    on = {name: values[0] for name, values in switches.items()}
    off = {name: values[1] for name, values in switches.items()}

    levels: dict[str, Json] = {}
    for name in names:
        if not levels and name not in switches:
            levels = {level: {name: level} for level in _levels(trials, name, on)}
            if levels and (word := _WORD_FOR_NONE.search(trials.template.source)):
                levels = {"none": {name: word[1]}} | levels
    if flags and not levels:  # each flag lowers the effort from the model's usual one
        levels = {level: {flags[level]: True} for level in LEVELS if level in flags}
        levels.setdefault("high", {})

    off = off or levels.get("none", {})
    thinks_by_default = not off or trials.render([USER]) != trials.render([USER], **off)
    return Efforts(switches, levels, thinks_by_default)


def _switch(trials: Trials, name: str) -> tuple[Any, Any] | None:
    """The variable's values for on and for off, if it is a switch."""
    if "effort" in name or "budget" in name or _is_shown(trials, name):
        return None
    for on, off in _SWITCH_VALUES:
        prompts = {trials.render([USER], **{name: value}) for value in (on, off)}
        if len(prompts) == 2 and "" not in prompts:
            return (off, on) if _NEGATIVE.search(name) else (on, off)
    return None


def _is_shown(trials: Trials, name: str, **others: Any) -> bool:
    """Whether the template writes the variable into the prompt, whatever its value."""
    return _UNKNOWN_LEVEL in trials.render([USER], **others, **{name: _UNKNOWN_LEVEL}).lower()


def _levels(trials: Trials, name: str, on: Json) -> list[str]:
    if _is_shown(trials, name, **on):
        return list(_USUAL_LEVELS) if "budget" not in name else []
    prompts = {level: trials.render([USER], **on, **{name: level}).lower() for level in LEVELS}
    fallback = trials.render([USER], **on, **{name: _UNKNOWN_LEVEL}).lower()
    if not fallback:
        return [level for level in LEVELS if prompts[level]]

    def is_known(level: str) -> bool:
        """An unknown level gets the default one, which the prompt or the template may name."""
        if prompts[level] != fallback:
            return bool(prompts[level])
        named = re.compile(rf"\b{level}\b")
        if any(len(named.findall(fallback)) > len(named.findall(other)) for other in prompts.values() if other):
            return True
        return level != "none" and bool(re.search(f"[\"']{level}[\"']", trials.template.source))

    if set(prompts.values()) == {fallback}:
        return []
    known = set(filter(is_known, LEVELS))
    is_one_sided = known.isdisjoint(("minimal", "low")) or known.isdisjoint(("high", "xhigh", "max"))
    if is_one_sided and all(prompts[level] != fallback for level in known):
        known.add("medium")  # stands for the default, so that not every effort is drawn to one end
    return [level for level in LEVELS if level in known]
