"""The flags that have an effect only together with another flag."""

from typing import Any, NamedTuple

import fitline as fl


class _Requirement(NamedTuple):
    """`flag` requires one of `alternatives`, each a flag or a flag and its value, in `commands` (default: all)."""

    flag: str
    alternatives: tuple[str, ...]
    commands: tuple[str, ...] = ()


_REQUIREMENTS = (
    _Requirement("--groups", ("--folds", "--test", "--penalty"), ("fit", "check")),
    _Requirement("--groups", ("--test",), ("show",)),
    _Requirement(
        "--by", ("--plot", "--effects", "--step", "--means", "--contrasts"), ("fit", "check", "select", "show")
    ),
    _Requirement("--groups", ("--penalty",), ("fit-targets",)),
    _Requirement("--folds", ("--penalty",), ("fit-targets",)),
    _Requirement("--database", ("--query",)),
    _Requirement("--query", ("--database",)),
    _Requirement("--column", ("--plot",)),
    _Requirement("--at", ("--effects", "--step", "--means", "--contrasts")),
    _Requirement("--strata", ("--se survey",)),
    _Requirement("--variance-ratio", ("--loss deming",)),
    _Requirement("--against", ("--contrasts",)),
    _Requirement("--adjust", ("--contrasts",)),
    _Requirement("--draws", ("--se wild",)),
    _Requirement("--no-standardize", ("--penalty", "--solver gd")),
    _Requirement("--sums", ("--save",)),
    _Requirement("--no-sums", ("--save",)),
)


def validate_flag_requirements(context: Any) -> None:
    """Raise `FitlineError` if the parsed command line has a flag without any of the flags that give it an effect."""
    declared_flags = {flag for parameter in context.command.params for flag in parameter.opts}
    given_flags = _get_given_flags(context)
    for requirement in _REQUIREMENTS:
        alternatives = [flag for flag in requirement.alternatives if flag.split()[0] in declared_flags]
        is_applicable = bool(alternatives) and context.command.name in (requirement.commands or [context.command.name])
        if is_applicable and requirement.flag in given_flags and given_flags.isdisjoint(alternatives):
            raise fl.FitlineError(
                f"{requirement.flag} has no effect without {' or '.join(alternatives)}. "
                f"Add {alternatives[0]}, or omit {requirement.flag}."
            )


def _get_given_flags(context: Any) -> set[str]:
    """Return each flag on the command line, both alone and followed by its value."""
    given_flags = set()
    for parameter in context.command.params:
        source = context.get_parameter_source(parameter.name)
        if source is not None and source.name == "COMMANDLINE":
            value = context.params.get(parameter.name)
            flags = parameter.secondary_opts if value is False else parameter.opts
            given_flags.update(flags)
            given_flags.update(f"{flag} {value}" for flag in flags)
    return given_flags
