"""Format a `ModelSpec` as the Python call that fits it."""

import dataclasses
from typing import Any

from fitline.options.rows import Folds
from fitline.specification.model_spec import ARRAY_COUNTS_COLUMN, ARRAY_WEIGHTS_COLUMN, ModelSpec


def format_python_call(spec: ModelSpec) -> str:
    """Format the call of `fit` or `select` for a spec, with `data` for the table and without default arguments."""
    keywords = _get_explicit_arguments(spec)
    del keywords["formula"]
    function = "fit"
    if spec.search:
        function = "select"
        del keywords["search"]
        keywords.pop("penalty", None)  # which the search chooses
        keywords |= {"method": spec.search.method, "criterion": spec.search.criterion}
        if Folds.from_option(spec.search.folds) != Folds():
            keywords["folds"] = spec.search.folds
    arguments = ["data", repr(spec.formula), *(f"{name}={_format_value(value)}" for name, value in keywords.items())]
    return f"model = fl.{function}({', '.join(arguments)})"


def _get_explicit_arguments(options: Any) -> dict[str, object]:
    """Return the constructor arguments of a dataclass instance that differ from their defaults."""
    parameters = [parameter for parameter in dataclasses.fields(options) if parameter.init]
    values = {parameter.name: getattr(options, parameter.name) for parameter in parameters}
    return {
        parameter.name: values[parameter.name]
        for parameter in parameters
        if values[parameter.name] != parameter.default
    }


def _format_value(value: object) -> str:
    if dataclasses.is_dataclass(value):
        arguments = (f"{name}={_format_value(item)}" for name, item in _get_explicit_arguments(value).items())
        return f"fl.{type(value).__name__}({', '.join(arguments)})"
    if value in (ARRAY_WEIGHTS_COLUMN, ARRAY_COUNTS_COLUMN):
        return str(value).removesuffix("=")
    return repr(value)
