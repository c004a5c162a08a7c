"""`fitline fit` and `fitline check`."""

from typing import Annotated

from typer import Context, Exit, Option

import fitline as fl
from fitline.cli.estimator_options import (
    DependenceOptions,
    GradientDescentOptions,
    ObjectiveOptions,
    PenaltyOptions,
    SpreadOption,
    StandardErrorOptions,
)
from fitline.cli.job import TestSetOption, TrainingJob
from fitline.cli.options import (
    CrossValidationOptions,
    DataArgument,
    FormulaArgument,
    InputOptions,
    JsonOption,
    RowOptions,
    validate_output_paths,
)
from fitline.cli.output_options import OutputOptions, OutputSection
from fitline.cli.postestimation_options import PostEstimationOptions, TableFileOptions
from fitline.cli.report_options import ReportOptions
from fitline.cli.terminal import print_json, print_result

_CHECK_FAILED_EXIT_CODE = 1


def run_fit(
    context: Context,
    data: DataArgument,
    formula: FormulaArgument,
    output_options: OutputOptions,
    report_options: ReportOptions,
    postestimation_options: PostEstimationOptions,
    table_file_options: TableFileOptions,
    row_options: RowOptions,
    validation_options: CrossValidationOptions,
    se_options: StandardErrorOptions,
    dependence_options: DependenceOptions,
    penalty_options: PenaltyOptions,
    objective_options: ObjectiveOptions,
    solver_options: GradientDescentOptions,
    input_options: InputOptions,
    test: TestSetOption = None,
    spread: SpreadOption = None,
) -> None:
    """Fit a model and print its summary.

    \b
    Examples:
      fitline fit houses.csv price --report report.html     automatic selection and preprocessing
      fitline fit houses.csv 'log(price) ~ area + zone' --test 0.2 --save model.json
      fitline fit houses.csv 'price ~ .' --penalty lasso --folds 5
      fitline fit snow.csv 'snowfall ~ degrees' --solver gd --history cost.csv
      fitline fit houses.csv 'price ~ area * zone' --anova --means zone --contrasts zone --importance

    \b
    Formulas:
      a + b     main effects          a:b   interaction     log(x) sqrt(x) x^2 poly(x, 3) spline(x, 4)
      . - id    all others but id     a*b   a + b + a:b     C(code)  C(g, ref="b")  C(month(day))
      - 1       no intercept          `a b` quoted name     I(a / b)  I(x > 10)  offset(x)
      y ~ x | firm + year   fixed effects                   y ~ x | price ~ cost   an instrument
      lag(y)  lag(x, 12)  diff(x)   with --order            season(date, 2)  season(t, 2, period=24)
    """
    if table_file_options.history and solver_options.solver != "gd":
        raise fl.FitlineError("--history applies only to gradient descent. Add --solver gd.")
    spec = _create_spec(
        formula,
        row_options,
        validation_options,
        se_options,
        dependence_options,
        penalty_options,
        solver_options,
        objective_options,
        spread,
    )
    job = TrainingJob.from_options(context, data, test, input_options, validation_options)
    validate_output_paths(
        job.input_paths,
        output_options.save,
        report_options.report,
        report_options.plot,
        table_file_options.residuals,
        table_file_options.history,
        table_file_options.absorbed,
        table_file_options.random_effects,
    )
    needs_more_passes = (
        validation_options.folds
        or test
        or report_options.report
        or report_options.plot
        or table_file_options.residuals
        or postestimation_options.requires_data
    )
    if needs_more_passes:
        job.train_table.enable_parse_cache()

    try:
        model = fl.fit(job.train_table, spec)
    except fl.DivergenceError as error:
        table_file_options.write_history(error.history)
        raise
    validation = None
    if validation_options.folds is not None:
        validation = fl.cross_validate(job.train_table, spec, folds=validation_options.create_folds_or_loo())

    sections = postestimation_options.create_sections(model, job.train_table, output_options.level, report_options.by)
    sections.extend(job.evaluate_test_set(model))
    if validation is not None:
        sections.append(_create_validation_section(validation))
    report_options.write_files(model, job, validation)
    table_file_options.write_files(model, job.train_table)

    prediction_error = None
    if not output_options.json:
        sections.append(job.summarize_diagnostics(model))
        has_report = report_options.report is not None
        prediction_error = job.estimate_prediction_error(model, validation, has_report=has_report)
    output_options.write_output(model, sections, prediction_error)


def _create_spec(
    formula: str,
    row_options: RowOptions,
    validation_options: CrossValidationOptions,
    se_options: StandardErrorOptions,
    dependence_options: DependenceOptions,
    penalty_options: PenaltyOptions,
    solver_options: GradientDescentOptions,
    objective_options: ObjectiveOptions,
    spread: fl.SpreadRule | None,
) -> fl.ModelSpec:
    seed = validation_options.seed
    return fl.ModelSpec(
        formula,
        weights=row_options.weights,
        counts=row_options.counts,
        missing=row_options.missing,
        se=se_options.create_standard_errors(validation_options.order, seed),
        penalty=penalty_options.create_penalty(validation_options),
        solver=solver_options.create_solver(penalty_options.standardize, seed),
        spread=spread,
        loss=objective_options.create_loss(seed),
        bounds=objective_options.create_bounds(),
        order=validation_options.create_order(),
        panel=validation_options.panel,
        correlation=dependence_options.create_correlation(),
        likelihood=dependence_options.likelihood,
    )


def _create_validation_section(validation: fl.Validation) -> OutputSection:
    fold_count = validation.folds.height
    is_leave_one_out = fold_count == 1  # its scores are pooled in one row
    method = "Leave-one-out" if is_leave_one_out else f"{fold_count}-fold"
    return OutputSection(f"{method} cross-validation\n{validation}", {"cross_validation": validation})


def run_check(
    context: Context,
    data: DataArgument,
    formula: FormulaArgument,
    report_options: ReportOptions,
    row_options: RowOptions,
    validation_options: CrossValidationOptions,
    se_options: StandardErrorOptions,
    dependence_options: DependenceOptions,
    penalty_options: PenaltyOptions,
    objective_options: ObjectiveOptions,
    solver_options: GradientDescentOptions,
    input_options: InputOptions,
    spread: SpreadOption = None,
    json: JsonOption = False,
    strict: Annotated[bool, Option("--strict", help="Exit with code 1 if any check fails.")] = False,
) -> None:
    """Fit a model, check its assumptions and print recommendations.

    \b
    Examples:
      fitline check houses.csv 'price ~ area + zone'
      fitline check sales.csv 'sales ~ price' --order date --strict
    """
    job = TrainingJob.from_options(context, data, None, input_options, validation_options)
    validate_output_paths(job.input_paths, report_options.report, report_options.plot)
    job.train_table.enable_parse_cache()
    spec = _create_spec(
        formula,
        row_options,
        validation_options,
        se_options,
        dependence_options,
        penalty_options,
        solver_options,
        objective_options,
        spread,
    )
    model = fl.fit(job.train_table, spec)
    checks = model.check(job.train_table, order=job.order)
    report_options.write_files(model, job)
    if json:
        print_json(dict(checks))
    else:
        print_result(checks.format_text(job.format_command))
    if strict and any(check.verdict == "fail" for check in checks.values()):
        raise Exit(_CHECK_FAILED_EXIT_CODE)
