"""Caffe's flag syntax on argparse: one dash or two, and switches spelt `-gray`, `-nogray` or `-gray=false`."""

import argparse
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

_TRUTH = dict.fromkeys(("1", "t", "true", "y", "yes"), True) | dict.fromkeys(("0", "f", "false", "n", "no"), False)


class Parser(argparse.ArgumentParser):
    """One command's parser."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        self._switches: set[str] = set()
        self.flags: set[str] = set()

    def flag(self, name: str, **options: Any) -> None:
        """A flag with a value. The options are `add_argument`'s."""
        self.flags.add(name)
        self.add_argument(f"--{name}", **options)

    def switch(self, name: str, help: str, default: bool = False) -> None:
        self._switches.add(name)
        self.add_argument(f"--{name}", action="store_true", default=default, help=help)
        negation = {"action": "store_false", "dest": name.replace("-", "_"), "help": argparse.SUPPRESS}
        self.add_argument(f"--no{name}", **negation)  # type: ignore[arg-type]

    def awaits_value(self, argument: str) -> bool:
        """Whether the word after this one belongs to it. An unknown flag is taken to have a value."""
        name = argument.lstrip("-")
        return argument.startswith("-") and "=" not in name and not {name, name.removeprefix("no")} & self._switches

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        return self.parse_intermixed_args([self._respelt(argument) for argument in arguments])

    def _respelt(self, argument: str) -> str:
        name, equals, value = argument.lstrip("-").partition("=")
        known = name in self.flags or {name, name.removeprefix("no")} & self._switches
        if not (argument.startswith("-") and known):
            return "--help" if argument == "-help" else argument
        if name in self._switches and equals:
            if value.lower() not in _TRUTH:
                self.error(f"--{name} is true or false, not {value!r}")
            return f"--{name}" if _TRUTH[value.lower()] else f"--no{name}"
        return f"--{name}{equals}{value}"

    def error(self, message: str) -> NoReturn:
        """Caffe exits with 1 for a bad flag."""
        self.print_usage(sys.stderr)
        self.exit(1, f"{self.prog}: error: {message}\n")
