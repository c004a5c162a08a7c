"""The class of every command: it groups options by topic in the help, and detects an unquoted formula."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from typer.core import TyperCommand

import fitline as fl
from fitline.cli.flag_requirements import validate_flag_requirements
from fitline.cli.options import QUERY_PLACEHOLDER
from fitline.cli.terminal import ERROR_EXIT_CODE, print_error

DEFAULT_TOPIC = "Options"
_REPLACED_KEY = "fitline.replaced_argument"


def _is_data_argument(parameter: Any) -> bool:
    return parameter.param_type_name == "argument" and parameter.name in ("data", "history")


class Command(TyperCommand):
    """A Typer command whose plain-text help has a section for each option's `rich_help_panel`."""

    def get_params(self, ctx: Any) -> list[Any]:
        """Omit the data argument if --query replaces it."""
        return [parameter for parameter in super().get_params(ctx) if parameter is not ctx.meta.get(_REPLACED_KEY)]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = defaultdict(list, {"Arguments": [], DEFAULT_TOPIC: []})
        for parameter in self.get_params(ctx):
            help_record = parameter.get_help_record(ctx)
            if help_record is None:
                continue
            topic = getattr(parameter, "rich_help_panel", None) or DEFAULT_TOPIC
            title = "Arguments" if parameter.param_type_name == "argument" else topic
            sections[title].append(help_record)
        for title, help_records in sections.items():
            if help_records:
                with formatter.section(title):
                    formatter.write_dl(help_records)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        takes_formula = any(str(parameter.name).startswith("formula") for parameter in self.params)
        # In `DATA price ~ area`, the tilde is a separate argument, which the shell may expand to the home directory.
        if takes_formula and any(argument in ("~", str(Path.home())) for argument in args[1:3]):
            print_error("The shell has split FORMULA at ~. Put it in quotes, as in 'price ~ area'.")
            ctx.exit(ERROR_EXIT_CODE)
        data_argument = next((parameter for parameter in self.params if _is_data_argument(parameter)), None)
        if data_argument and any(argument.partition("=")[0] == "--query" for argument in args):
            ctx.meta[_REPLACED_KEY] = data_argument
            ctx.params[data_argument.name] = QUERY_PLACEHOLDER if data_argument.nargs == 1 else [QUERY_PLACEHOLDER]
        remaining_args: list[str] = super().parse_args(ctx, args)
        try:
            validate_flag_requirements(ctx)
        except fl.FitlineError as error:
            print_error(str(error))
            ctx.exit(ERROR_EXIT_CODE)
        return remaining_args
