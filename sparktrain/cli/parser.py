"""What the commands' parsers have in common: a mistyped word is named, with the nearest right one."""

import argparse
from typing import Any, NoReturn, TypeAlias

from sparktrain import checks, yarn
from sparktrain.errors import SettingError

Commands: TypeAlias = "argparse._SubParsersAction[Parser]"


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # No abbreviations: --token must not pass for --token-file.
        super().__init__(allow_abbrev=False, **options)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        # First, since argparse would say of --modle only that --model is missing. Only a command gets `args` whole.
        if self._subparsers is None:
            for flag in (word.partition("=")[0] for word in args or () if word.startswith("--") and word != "--"):
                if flag not in self._option_string_actions:
                    known = [name[2:] for name in self._option_string_actions if name.startswith("--")]
                    near = checks.nearest(flag[2:], known).replace(" '", " '--")
                    self.error(f"there is no flag {flag}.{near or ' See --help.'}")
        return super().parse_known_args(args, namespace)

    def error(self, message: str) -> NoReturn:
        try:
            super().error(message)
        finally:
            yarn.report(SettingError(message))

    def _check_value(self, action: argparse.Action, value: Any) -> None:
        try:
            super()._check_value(action, value)
        except argparse.ArgumentError as error:
            error.message += f".{checks.nearest(value, list(action.choices or ()))}"
            raise
