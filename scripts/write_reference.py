"""Print the manual's reference page, from the docstrings and from trying each estimator.

python scripts/write_reference.py > docs/reference.md
"""

import inspect
import re
import warnings

import polars as pl
from typer.main import get_command

import fitline as fl
from fitline.cli.app import app

FORMULA = "price ~ area + age"
FIT_ARGUMENTS = {
    "Least squares": (FORMULA, {}),
    "With a robust `se`": (FORMULA, {"se": "HC3"}),
    "Gradient descent, converged": (FORMULA, {"solver": fl.GradientDescent()}),
    "Ridge, of given strength": (FORMULA, {"penalty": fl.Ridge(0.1)}),
    "Lasso, or any tuned penalty": (FORMULA, {"penalty": fl.Lasso()}),
    "Huber": (FORMULA, {"loss": "huber"}),
    "MM": (FORMULA, {"loss": "mm"}),
    "Quantile": (FORMULA, {"loss": "absolute"}),
    "Bounds": (FORMULA, {"bounds": {"area": (0, None)}}),
    "Deming": ("price ~ area", {"loss": fl.Deming(1e6)}),
    "Fixed effects": (f"{FORMULA} | zone", {}),
    "Instruments": ("price ~ age | area ~ rooms", {}),
    "Mixed": (f"{FORMULA} + (1 | zone)", {}),
    "Autoregressive errors": (FORMULA, {"order": "id", "correlation": fl.AR(1)}),
    "From `select`": (fl.ModelSpec(FORMULA, search=fl.SearchSpec("best", "bic")), {}),
}
OPERATIONS = {
    "Standard errors": lambda model, _: model.coefficients()["std_error"],
    "`anova`": lambda model, _: model.anova()["p_value"],
    "AIC": lambda model, _: pl.Series([model.stats.aic]),
    "Prediction intervals": lambda model, data: model.intervals(data)["pi_high"],
    "VIF": lambda model, _: model.compute_vif()["vif"],
    "`update`": lambda model, data: model.update(data).coefficients()["estimate"],
}


def format_table(header, rows):
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (header, *rows)]
    lines.insert(1, "|" + "---|" * len(header))
    return "\n".join(lines)


def summarize_docstring(value):
    """Return the first paragraph and the description of the result."""
    docstring = inspect.getdoc(value)
    summary = " ".join(docstring.partition("\n\n")[0].split())
    result = re.search(r"^Returns:\n(.*?)(\n\n|\Z)", docstring, re.DOTALL | re.MULTILINE)
    return f"{summary} **Returns:** {' '.join(result[1].split())}" if result else summary


def format_call(name, value):
    if not callable(value) or (inspect.isclass(value) and issubclass(value, Exception)):
        return f"`{name}`"
    parameters = [
        parameter.replace(annotation=parameter.empty, default=parameter.empty)
        for parameter in inspect.signature(value).parameters.values()
        if parameter.name != "self" and not parameter.name.startswith("_")
    ]
    return f"`{name}{inspect.Signature(parameters) if parameters or inspect.isfunction(value) else ''}`"


def format_members(members):
    rows = [[format_call(name, value), summarize_docstring(value)] for name, value in members]
    return format_table(["Name", "Description"], rows)


def is_supported(operation, model, data):
    try:
        return operation(model, data).is_finite().any()
    except fl.FitlineError:
        return False


def format_capabilities():
    data = fl.read(fl.example("houses"))
    rows = []
    for label, (formula, options) in FIT_ARGUMENTS.items():
        model = fl.fit(data, formula, **options)
        rows.append(
            [label, *("Yes" if is_supported(operation, model, data) else "No" for operation in OPERATIONS.values())]
        )
    return format_table(["Fit", *OPERATIONS], rows)


def main():
    warnings.simplefilter("ignore", fl.FitlineWarning)
    exports = [(name, getattr(fl, name)) for name in fl.__all__]
    model_members = [(name, value) for name, value in inspect.getmembers(fl.Model) if not name.startswith("_")]
    commands = [[f"`{name}`", command.help.partition("\n")[0]] for name, command in get_command(app).commands.items()]
    sections = [
        "# API and commands",
        "`scripts/write_reference.py` generates this page. See also the [conventions](conventions.md).",
        "## Estimator capabilities",
        'Where a cell is "No", the result is NaN or an error, with the reason.',
        format_capabilities(),
        "## Functions",
        format_members((name, value) for name, value in exports if inspect.isfunction(value)),
        "## Model",
        format_members(model_members),
        "## Options, results and errors",
        format_members((name, value) for name, value in exports if inspect.isclass(value)),
        "## Commands",
        "`fitline COMMAND --help` lists each command's flags, with examples.",
        format_table(["Command", "Description"], commands),
    ]
    print("\n\n".join(sections))


if __name__ == "__main__":
    main()
