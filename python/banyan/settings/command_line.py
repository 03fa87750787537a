"""From what the operator wrote to settings. Words, a YAML file and keyword arguments all pass one parser."""

import argparse
import contextlib
import difflib
import json
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from banyan.settings.config import Config, StartupError
from banyan.settings.config_file import read_config_file
from banyan.settings.dotted_flags import join_dotted
from banyan.settings.flags import SECTIONS, add_section, build_config, peer_flags
from banyan.settings.peer_flags import OTHER_CHOICES, PeerFlag
from banyan.settings.peer_idioms import IDIOMS

_SHORT = {  # vLLM's
    "-tp": "--tp",
    "-pp": "--pp",
    "-dp": "--dp",
    "-ep": "--enable-expert-parallel",
    "-q": "--quantization",
    "-sc": "--speculative-config",
    "-cc": "--compilation-config",
    "-ac": "--attention-config",
    **{f"-O{level}": f"--optimization-level={level}" for level in range(4)},
}
# argparse takes these for values, which a flag of several values would swallow: an API key, for one.
_MANGLED_FLAG = re.compile(
    r"\s+--(?P<spaced>[\w-]+)"  # after a backslash that does not end its line
    r"|\s*-?[\u2010-\u2015\u2212]+-?(?P<dashed>\w[\w-]*)"  # pasted from a word processor
    r"|--(?P<joined>[\w-]+)\s"  # one entry of a list of arguments, with its value
)


class _PeerAction(argparse.Action):
    """Translates, ignores or refuses a flag of SGLang's or vLLM's, as the PeerFlag in `const` says."""

    def __call__(self, _: object, namespace: argparse.Namespace, values: Any, spelling: str | None = None) -> None:
        flag: PeerFlag = self.const
        value = " ".join(values)
        settings = flag.values.get(value)
        if flag.translate:
            with contextlib.suppress(ValueError, RecursionError):
                settings = flag.translate(value)
        if settings is not None:
            vars(namespace).update(settings)
        elif flag.outcome == "ignored":
            _warn(f"{spelling} is ignored. {flag.reason}")
        else:
            given = f"{spelling} {value}".strip()
            raise StartupError(f"{given} is not supported. {flag.reason}")


class Parser(argparse.ArgumentParser):
    """Takes every flag. A fault is a StartupError of one line, which repeats no value that could be a key."""

    def __init__(self, **about: Any) -> None:
        self.actions: dict[str, argparse.Action] = {}  # by each spelling
        super().__init__(epilog="docs/flags.md also lists the flags of SGLang and vLLM that are accepted.", **about)
        self.add_argument("--config", metavar="FILE", help="A YAML file of flags. The command line overrules it.")
        for section in SECTIONS.values():
            self.add_section(section)
        for spellings, flag in peer_flags():
            hidden: dict[str, Any] = {"help": argparse.SUPPRESS, "default": argparse.SUPPRESS}
            self.add_argument(*spellings, action=_PeerAction, nargs="*", const=flag, **hidden)

    def add_argument(self, *spellings: str, **about: Any) -> argparse.Action:
        action = super().add_argument(*spellings, **about)
        self.actions |= dict.fromkeys(action.option_strings, action)
        return action

    def add_section(self, section: type) -> None:
        for action in add_section(self, section):
            self.actions |= dict.fromkeys(action.option_strings, action)

    def error(self, message: str) -> NoReturn:
        raise StartupError(message.removeprefix("argument ").rstrip(".") + ".")

    def read(self, words: Sequence[str]) -> dict[str, Any]:
        """The values by field name. As in vLLM, the first word may be the model, and a flag may have underscores."""
        words = join_dotted(words, self._respell)
        if words and not words[0].startswith("-"):
            words.insert(0, "--model-path")
        words = [*self._config_words(words), *words]
        if any("\ud800" <= character <= "\udfff" for word in words for character in word):
            raise StartupError("A flag's value is not UTF-8. Rename the file, or link to it under another name.")
        values, unknown = self.parse_known_args(words)
        if unknown:
            raise StartupError(self._explain(unknown[0], words))
        for name, others in OTHER_CHOICES.items():
            value = getattr(values, name)
            if value in others:
                default = self.get_default(name)
                setattr(values, name, default)
                _warn(f"--{name.replace('_', '-')} {value} is ignored. Banyan has no such choice, and uses {default}.")
        for idiom in IDIOMS:
            idiom(vars(values))
        return vars(values)

    def spell(self, settings: Mapping[str, Any]) -> Iterator[str]:
        """The command-line words for settings that are given by name, as in a YAML file or by keyword."""
        for name, value in settings.items():
            flag = "--" + name.lstrip("-").replace("_", "-")
            if flag not in self.actions:
                raise StartupError(self._explain(flag, ()))
            if value is True:
                yield flag
            elif value is False:
                negation = "--no-" + flag.removeprefix("--")
                if negation in self.actions:
                    yield negation
            elif isinstance(value, list | tuple) and self.actions[flag].nargs:
                if value:
                    yield flag
                    yield from map(str, value)
            elif isinstance(value, dict | list):
                yield f"{flag}={json.dumps(value, default=str)}"
            elif value is not None:
                yield f"{flag}={value}"

    def _config_words(self, words: Sequence[str]) -> list[str]:
        finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        finder.add_argument("--config", nargs="?", const="", action="append", default=[])
        paths = finder.parse_known_args(words)[0].config
        if len(paths) > 1:
            raise StartupError("--config is given twice. Put all the flags in one file.")
        if "" in paths:
            raise StartupError("--config needs the path of a YAML file.")
        return [word for path in paths for word in self.spell(read_config_file(Path(path)))]

    def _respell(self, word: str) -> str:
        """Writes a flag out in full. argparse's own abbreviation fails where a prefix fits two aliases of one flag."""
        if mangled := _MANGLED_FLAG.match(word):
            name = mangled["spaced"] or mangled["dashed"] or mangled["joined"]
            raise StartupError(f"--{name} is not written as a flag. It needs two plain hyphens, and a word of its own.")
        flag, equals, value = word.partition("=")
        if not flag.startswith("--"):
            return _SHORT.get(flag, flag) + equals + value
        flag = flag.replace("_", "-")
        if flag not in self.actions:
            fits = {action: name for name, action in reversed(self.actions.items()) if name.startswith(flag)}
            own = {action: name for action, name in fits.items() if not isinstance(action, _PeerAction)}
            fits = own or fits
            if len(fits) > 1:
                raise StartupError(f"{flag} could be any of {', '.join(sorted(fits.values()))}.")
            flag = next(iter(fits.values()), flag)
        return flag + equals + value

    def _explain(self, word: str, words: Sequence[str]) -> str:
        """The error for a word that the parser does not know. It never repeats a value, which could be a key."""
        if word.startswith("--"):
            flag = word.partition("=")[0]
            near = difflib.get_close_matches(flag, self.actions, n=1, cutoff=0.8)
            advice = f"Did you mean {near[0]}?" if near else "--help lists them."
            return f"There is no flag {flag}. {advice}"
        last_use = max(index for index, other in enumerate(words) if other == word)
        flags_before = [earlier.partition("=")[0] for earlier in words[:last_use] if earlier.startswith("--")]
        where = f"after {flags_before[-1]}" if flags_before else "before the flags"
        return f"There is a word too many {where}. --help says what each flag takes."


def config_from_settings(settings: Mapping[str, Any], **defaults: Any) -> Config:
    """The settings for keyword arguments, which are flags with underscores."""
    parser = Parser()
    parser.set_defaults(**defaults)
    return build_config(parser.read(list(parser.spell(settings))))


def _warn(line: str) -> None:
    print(f"warning: {line}", file=sys.stderr)
