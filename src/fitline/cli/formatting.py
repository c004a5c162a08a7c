"""Format the running command line, or the one that applies a recommendation to it."""

import re
import shlex
from collections.abc import Iterator
from typing import Any, NamedTuple

import typer

import fitline as fl

# The flags that determine a field of `ModelSpec`. Any other field has one flag, with the field's name.
_SPEC_FIELD_FLAGS = {
    "se": ("--se", "--cluster", "--lags", "--draws", "--strata"),
    "loss": ("--loss", "--threshold", "--variance-ratio"),
    "correlation": ("--ar",),
}
# A recommended command omits these, since running it would overwrite the files of the current model.
_OUTPUT_FLAGS = {
    *("--save", "--sums", "--no-sums", "--report", "--plot", "--kind", "--column"),
    *("--residuals", "--dfbetas", "--history", "--absorbed", "--random-effects"),
}
_PENALTY_NAMES_BY_L1_RATIO = {0.0: "ridge", 1.0: "lasso"}


class _Flag(NamedTuple):
    """A flag with its value, which is None for a switch."""

    name: str
    value: str | None = None


def format_cli_command(context: typer.Context, recommendation: fl.Cure | None) -> str:
    """Format the command of `context`, or that of a recommendation's spec with every flag that still applies."""
    command_name = str(context.command.name)
    arguments = list(_get_arguments(context))
    flags = list(_get_flags(context))
    if recommendation is not None:
        # `check` also fits the model, so it can apply a recommendation for `fit`.
        keeps_check_command = command_name == "check" and recommendation.call == "fit"
        if not keeps_check_command:
            command_name = recommendation.call
        arguments = [*(() if context.params.get("query") else arguments[:1]), recommendation.spec.formula]
        accepted_flag_names = _get_flag_names(context, command_name) - _OUTPUT_FLAGS
        if all(flag.name not in ("--effects", "--step", "--means", "--contrasts") for flag in flags):
            accepted_flag_names.discard("--by")
        flags = _apply_recommendation([flag for flag in flags if flag.name in accepted_flag_names], recommendation)
    flag_tokens = [token for flag in flags for token in flag if token is not None]
    return shlex.join(["fitline", command_name, *arguments, *flag_tokens])


def _get_explicit_parameters(context: typer.Context) -> Iterator[tuple[Any, list[Any]]]:
    """Yield each parameter that is on the command line, in that order, with its values."""
    parameters = {parameter.name: parameter for parameter in context.command.params}
    for name, value in context.params.items():
        source = context.get_parameter_source(name)
        if source is not None and source.name == "COMMANDLINE":
            values = list(value) if isinstance(value, list | tuple) else [value]
            yield parameters[name], values


def _get_arguments(context: typer.Context) -> Iterator[str]:
    for parameter, values in _get_explicit_parameters(context):
        if parameter.param_type_name == "argument":
            yield from map(str, values)


def _get_flags(context: typer.Context) -> Iterator[_Flag]:
    for parameter, values in _get_explicit_parameters(context):
        if parameter.param_type_name != "option":
            continue
        if parameter.is_flag:
            yield _Flag(parameter.opts[-1] if values[0] else parameter.secondary_opts[-1])
        elif parameter.name == "database":
            yield _Flag("--database", _remove_password(values[0]))
        else:
            yield from (_Flag(parameter.opts[-1], str(value)) for value in values)


def _remove_password(url: str) -> str:
    """Remove a URL's password, and its parameters, which may include one."""
    return re.sub(r"(://[^:@/]*):[^@]*@", r"\1@", url, count=1).partition("?")[0]


def _get_flag_names(context: typer.Context, command_name: str) -> set[str]:
    root_command: Any = context.find_root().command
    parameters = root_command.commands[command_name].params
    return {name for parameter in parameters for name in (*parameter.opts, *parameter.secondary_opts)}


def _apply_recommendation(flags: list[_Flag], recommendation: fl.Cure) -> list[_Flag]:
    """Replace the flags of the spec fields that the recommendation changes."""
    changed_fields = recommendation.settings.keys()
    replaced_names = {name for field in changed_fields for name in _SPEC_FIELD_FLAGS.get(field, [f"--{field}"])}
    kept_flags = [flag for flag in flags if flag.name not in replaced_names]
    if (
        changed_fields & {"loss", "penalty", "correlation"} or "|" in recommendation.formula
    ):  # which have no closed form for leave-one-out errors
        kept_flags = [_Flag("--folds", "10") if flag == ("--folds", "loo") else flag for flag in kept_flags]
    if recommendation.spec.spread is None:
        kept_flags = [flag for flag in kept_flags if flag.name != "--spread"]
    new_flags = [
        flag for field in changed_fields for flag in _format_spec_field(field, getattr(recommendation.spec, field))
    ]
    return [*kept_flags, *new_flags]


def _format_spec_field(field: str, value: object) -> list[_Flag]:
    if isinstance(value, fl.Cluster):
        return [_Flag("--cluster", column) for column in value.columns]
    if isinstance(value, fl.AR):
        return [_Flag("--ar", str(value.p))]
    if isinstance(value, fl.NeweyWest):
        return [_Flag("--se", "newey-west")]
    if isinstance(value, fl.ElasticNet):
        return [_Flag("--penalty", _PENALTY_NAMES_BY_L1_RATIO.get(value.l1_ratio, "elastic-net"))]
    return [_Flag(f"--{field}", str(value))]
