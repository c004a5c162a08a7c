"""`fitline select`, `fitline compare` and `fitline fit-by`."""

from typing import Annotated

from typer import Argument, Context, Option

import fitline as fl
from fitline.cli.estimator_options import ObjectiveOptions, PenaltyOptions, SpreadOption, StandardErrorOptions
from fitline.cli.job import TestSetOption, TrainingJob
from fitline.cli.options import (
    CrossValidationOptions,
    DataArgument,
    FormulaArgument,
    InputOptions,
    JsonOption,
    RowOptions,
    TimeOptions,
    validate_output_paths,
)
from fitline.cli.output_options import OutputOptions, OutputPathOption, OutputSection, write_table_output
from fitline.cli.report_options import ReportOptions

_SearchMethodOption = Annotated[
    fl.SearchMethod,
    Option(help="auto also tries penalties, nonlinear terms and interactions; best is exact best-subset selection."),
]


def run_select(
    context: Context,
    data: DataArgument,
    formula: FormulaArgument,
    output_options: OutputOptions,
    report_options: ReportOptions,
    row_options: RowOptions,
    validation_options: CrossValidationOptions,
    input_options: InputOptions,
    method: _SearchMethodOption = "auto",
    criterion: Annotated[fl.Criterion, Option(help="The criterion to minimize.")] = "cv",
    test: TestSetOption = None,
    spread: SpreadOption = None,
) -> None:
    """Select the best model, with nested cross-validation.

    \b
    Examples:
      fitline select houses.csv price --save model.json
      fitline select houses.csv 'price ~ .' --method best --criterion bic
    """
    job = TrainingJob.from_options(context, data, test, input_options, validation_options)
    folds = validation_options.create_folds()
    validate_output_paths(job.input_paths, output_options.save, report_options.report, report_options.plot)
    model = fl.select(
        job.train_table,
        formula,
        method=method,
        criterion=criterion,
        folds=folds,
        weights=row_options.weights,
        counts=row_options.counts,
        missing=row_options.missing,
        spread=spread,
        order=validation_options.create_order(),
        panel=validation_options.panel,
    )

    report_options.write_files(model, job)
    # The section has no text, because the model's summaries already show the search.
    search_section = OutputSection("", {"selection": model.selection, "validation": model.validation})
    sections = [search_section, *job.evaluate_test_set(model)]
    prediction_error = job.estimate_prediction_error(model, has_report=report_options.report is not None)
    output_options.write_output(model, sections, prediction_error)


def run_compare(
    data: DataArgument,
    formulas: Annotated[
        list[str], Argument(metavar="FORMULA...", help="Formulas with the same target column.", show_default=False)
    ],
    row_options: RowOptions,
    validation_options: CrossValidationOptions,
    penalty_options: PenaltyOptions,
    objective_options: ObjectiveOptions,
    input_options: InputOptions,
    output_path: OutputPathOption = None,
    json: JsonOption = False,
) -> None:
    """Rank models by cross-validation on the same rows and folds.

    \b
    Example:
      fitline compare houses.csv 'price ~ area' 'log(price) ~ log(area)' price
    """
    table = input_options.scan_files(data)
    penalty = penalty_options.create_penalty(validation_options)
    validate_output_paths(table.paths, output_path)
    comparison = fl.compare(
        table,
        formulas,
        weights=row_options.weights,
        counts=row_options.counts,
        missing=row_options.missing,
        order=validation_options.create_order(),
        panel=validation_options.panel,
        loss=objective_options.create_loss(validation_options.seed),
        bounds=objective_options.create_bounds(),
        folds=validation_options.create_folds_or_loo(),
        penalty=penalty,
    )
    write_table_output(comparison, output_path, as_json=json)


def run_fit_targets(
    data: DataArgument,
    formula: Annotated[str, Argument(metavar="FORMULA", help="Such as 'price + rent ~ area'.", show_default=False)],
    row_options: RowOptions,
    validation_options: CrossValidationOptions,
    se_options: StandardErrorOptions,
    penalty_options: PenaltyOptions,
    objective_options: ObjectiveOptions,
    input_options: InputOptions,
    output_path: OutputPathOption = None,
    json: JsonOption = False,
) -> None:
    """Fit several targets on the same features, and print their coefficients.

    \b
    Example:
      fitline fit-targets houses.csv 'price + rooms ~ area + zone' -o coefficients.csv
    """
    table = input_options.scan_files(data)
    validate_output_paths(table.paths, output_path)
    models = fl.fit_targets(
        table,
        formula,
        weights=row_options.weights,
        counts=row_options.counts,
        missing=row_options.missing,
        se=se_options.create_standard_errors(validation_options.order, validation_options.seed),
        penalty=penalty_options.create_penalty(validation_options),
        loss=objective_options.create_loss(validation_options.seed),
        bounds=objective_options.create_bounds(),
        order=validation_options.create_order(),
        panel=validation_options.panel,
    )
    write_table_output(models.coefficients(), output_path, as_json=json)


def run_fit_by(
    data: DataArgument,
    formula: FormulaArgument,
    by: Annotated[str, Argument(metavar="COLUMN", help="The grouping column.", show_default=False)],
    row_options: RowOptions,
    time_options: TimeOptions,
    se_options: StandardErrorOptions,
    objective_options: ObjectiveOptions,
    input_options: InputOptions,
    output_path: OutputPathOption = None,
    json: JsonOption = False,
) -> None:
    """Fit a model for each group, in one pass.

    \b
    Example:
      fitline fit-by houses.csv 'price ~ area' zone -o slopes.csv
    """
    table = input_options.scan_files(data)
    validate_output_paths(table.paths, output_path)
    group_coefficients = fl.fit_by(
        table,
        formula,
        by,
        weights=row_options.weights,
        counts=row_options.counts,
        missing=row_options.missing,
        order=time_options.create_order(),
        panel=time_options.panel,
        loss=objective_options.create_loss(),
        bounds=objective_options.create_bounds(),
        se=se_options.create_standard_errors(order=None),
    )
    write_table_output(group_coefficients, output_path, as_json=json)
