"""Arguments and option groups that several commands share.

An option group is a dataclass whose fields are Typer options. Its `topic` is their section heading in the help.
"""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, get_args

from typer import Argument, Option

import fitline as fl

DataArgument = Annotated[
    str, Argument(metavar="DATA", help="A file, a quoted glob, or - for standard input.", show_default=False)
]
FormulaArgument = Annotated[
    str,
    Argument(metavar="FORMULA", help="Such as 'log(price) ~ area + zone', or the target's name.", show_default=False),
]
ModelArgument = Annotated[Path, Argument(metavar="MODEL", help="A file written by --save.", show_default=False)]
JsonOption = Annotated[bool, Option("--json", help="Print the result as JSON.")]

QUERY_PLACEHOLDER = "the query"  # the value of DATA when --query replaces it

_SEPARATOR_ALIASES = {"tab": "\t", "\\t": "\t", "space": " "}


def flatten_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap `command` for Typer: in the wrapper's signature, each option group is replaced by its fields."""
    group_classes: dict[str, Any] = {}
    flat_parameters: list[inspect.Parameter] = []
    for parameter in inspect.signature(command).parameters.values():
        if dataclasses.is_dataclass(parameter.annotation):
            group_classes[parameter.name] = parameter.annotation
        else:
            flat_parameters.append(parameter)

    group_fields = {name: inspect.signature(group_class).parameters for name, group_class in group_classes.items()}
    for group_name, group_class in group_classes.items():
        flat_parameters.extend(_set_topic(parameter, group_class) for parameter in group_fields[group_name].values())

    @functools.wraps(command)
    def run_command(**arguments: Any) -> None:
        groups = {}
        for group_name, group_class in group_classes.items():
            field_values = {field_name: arguments.pop(field_name) for field_name in group_fields[group_name]}
            groups[group_name] = group_class(**field_values)
        command(**arguments, **groups)

    keyword_parameters = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in flat_parameters]
    run_command.__dict__["__signature__"] = inspect.Signature(keyword_parameters)
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in flat_parameters}
    return run_command


def _set_topic(parameter: inspect.Parameter, group_class: Any) -> inspect.Parameter:
    """Return `parameter` with its help section set to the `topic` of the class that declares it."""
    declaring_class = next(base for base in group_class.__mro__ if parameter.name in inspect.get_annotations(base))
    value_type, option = get_args(parameter.annotation)
    option = copy.copy(option)
    option.rich_help_panel = declaring_class.topic
    return parameter.replace(annotation=Annotated[value_type, option])


def validate_output_paths(input_paths: Iterable[Path], *output_paths: Path | None) -> None:
    """Raise `FitlineError` if an output has no parent directory, or would overwrite an input or another output."""
    reserved_paths = list(input_paths)
    for path in output_paths:
        if path is not None:
            fl.check_output(path, reserved_paths)
            reserved_paths.append(path)


@dataclass(frozen=True)
class InputOptions:
    """Options for reading and parsing the data."""

    topic: ClassVar[str] = "Reading the data"
    separator: Annotated[
        str | None, Option(metavar="CHAR", help="The field delimiter: a character, 'tab' or 'space'.")
    ] = None
    decimal: Annotated[Literal[".", ","] | None, Option(help="The decimal separator.")] = None
    header: Annotated[bool | None, Option("--header/--no-header", help="Whether the first row is a header.")] = None
    sheet: Annotated[str | None, Option(metavar="NAME", help="The worksheet's name or 1-based index.")] = None
    encoding: Annotated[str | None, Option(metavar="NAME", help="The text encoding, such as cp1250.")] = None
    dayfirst: Annotated[
        bool | None, Option("--dayfirst/--monthfirst", help="The field order of dates such as 01/02/2021.")
    ] = None
    gap: Annotated[
        list[str] | None, Option(metavar="TOKEN", help="An additional token for a missing value. Repeatable.")
    ] = None
    keep_codes: Annotated[
        bool, Option("--keep-codes", help="Keep possible sentinel values, such as -999, as numbers.")
    ] = False
    text: Annotated[list[str] | None, Option(metavar="COLUMN", help="A column to keep as text. Repeatable.")] = None
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="A Dask scheduler whose workers read the files.")
    ] = None

    database: Annotated[
        str | None, Option(metavar="URL", help="postgresql://user@host/name, sqlite:///file or duckdb:///file.")
    ] = None
    query: Annotated[str | None, Option(metavar="SQL", help="A SELECT on --database, in place of DATA.")] = None

    def scan_files(self, paths: str | list[str]) -> fl.Table:
        """Open files or globs lazily with these options, or the query if `paths` is `QUERY_PLACEHOLDER`."""
        if self.database and self.query and paths in (QUERY_PLACEHOLDER, [QUERY_PLACEHOLDER]):
            return fl.scan_sql(self.database, self.query)
        separator = self.separator
        if separator is not None:
            separator = _SEPARATOR_ALIASES.get(separator, separator)
        null_tokens: Sequence[str] | None = self.gap or None
        if null_tokens is None and self.keep_codes:
            null_tokens = ()  # an empty sequence disables the detection of sentinel values
        return fl.scan(
            paths,
            separator=separator,
            decimal=self.decimal,
            header=self.header,
            sheet=self.sheet,
            encoding=self.encoding,
            dayfirst=self.dayfirst,
            gaps=null_tokens,
            text=self.text or (),
            scheduler=self.scheduler,
        )


@dataclass(frozen=True)
class WeightOptions:
    """Options for precision and frequency weights."""

    topic: ClassVar[str] = "Weights and missing values"
    weights: Annotated[str | None, Option(metavar="COLUMN", help="Precision weights (inverse variances).")] = None
    counts: Annotated[
        str | None, Option(metavar="COLUMN", help="Frequency weights (the number of times that each row occurs).")
    ] = None


@dataclass(frozen=True)
class RowOptions(WeightOptions):
    """Options for weights and for rows with missing values."""

    topic: ClassVar[str] = "Weights and missing values"
    missing: Annotated[
        fl.MissingRule | None,
        Option(help="Drop rows with missing values, or impute (fill). Default: drop with a formula, otherwise fill."),
    ] = None


@dataclass(frozen=True)
class TimeOptions:
    """Options for time series and panel data."""

    topic: ClassVar[str] = "Time and panels"
    order: Annotated[
        str | None, Option(metavar="COLUMN", help="The time column, for lags, forecasts, splits and diagnostics.")
    ] = None
    panel: Annotated[str | None, Option(metavar="COLUMN", help="The entity column of panel data.")] = None
    time_step: Annotated[
        str | None,
        Option(
            metavar="STEP",
            help="The length of a period: row (as for trading days), day, month, a number… Default: inferred.",
        ),
    ] = None

    def create_order(self) -> str | fl.Order | None:
        """Create the `order` argument of `fl.fit`."""
        if self.time_step is None:
            return self.order
        if self.order is None:
            raise fl.FitlineError("--time-step requires a time column. Add --order COLUMN.")
        is_number = self.time_step.replace(".", "", 1).isdecimal()
        step = float(self.time_step) if is_number else self.time_step
        return fl.Order(self.order, step)


@dataclass(frozen=True)
class CrossValidationOptions(TimeOptions):
    """Options for assigning rows to folds and to the test set."""

    topic: ClassVar[str] = "Cross-validation"
    folds: Annotated[
        str | None, Option(metavar="K", help="The number of folds (10 if needed), or 'loo' for leave-one-out.")
    ] = None
    groups: Annotated[str | None, Option(metavar="COLUMN", help="Hold out all rows of a group together.")] = None
    seed: Annotated[int, Option(help="The random seed.")] = 0

    def create_folds(self) -> fl.Folds:
        """Create the `folds` argument of a function that does not support leave-one-out."""
        if self.folds is None:
            fold_count = fl.Folds().k
        elif self.folds.lstrip("-").isdecimal():
            fold_count = int(self.folds)
        else:
            raise fl.FitlineError(
                f"--folds must be an integer here; got {self.folds!r}. "
                "'loo' applies only to cross-validating and comparing models without a penalty."
            )
        return fl.Folds(fold_count, self.groups, self.order, self.seed)

    def create_folds_or_loo(self) -> fl.Folds | Literal["loo"]:
        """Create the `folds` argument of a function that supports leave-one-out."""
        return "loo" if self.folds == "loo" else self.create_folds()
