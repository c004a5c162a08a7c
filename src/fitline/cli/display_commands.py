"""Commands that display saved models: `show`, `table` and `anova`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

import fitline as fl
from fitline.cli.job import TrainingJob
from fitline.cli.options import InputOptions, JsonOption, ModelArgument, validate_output_paths
from fitline.cli.output_options import OutputOptions
from fitline.cli.postestimation_options import PostEstimationOptions
from fitline.cli.report_options import ReportOptions
from fitline.cli.terminal import print_json, print_result

_ModelsArgument = Annotated[
    list[Path], Argument(metavar="MODEL...", help="Files written by --save.", show_default=False)
]


def run_show(
    context: Context,
    model_path: ModelArgument,
    output_options: OutputOptions,
    report_options: ReportOptions,
    postestimation_options: PostEstimationOptions,
    input_options: InputOptions,
    data: Annotated[
        str | None, Argument(metavar="[DATA]", help="Data for marginal means and effects, plots or a report.")
    ] = None,
) -> None:
    """Print a saved model's summary and post-estimation tables.

    \b
    Examples:
      fitline show model.json --importance
      fitline show model.json houses.csv --contrasts zone
    """
    model = fl.load(model_path)
    table = None if data is None else input_options.scan_files(data)
    data_paths = () if table is None else table.paths
    validate_output_paths([model_path, *data_paths], report_options.report, report_options.plot)
    sections = postestimation_options.create_sections(model, table, output_options.level, report_options.by)
    if table is not None:
        job = TrainingJob(table, test_table=None, order=None, context=context)
        report_options.write_files(model, job, is_loaded=True)
    elif report_options.report:
        raise fl.FitlineError("--report requires data. Add DATA after MODEL.")
    elif report_options.plot:
        model.plot(None, report_options.kind, path=report_options.plot)
    output_options.write_output(model, sections)


def run_table(
    model_paths: _ModelsArgument,
    name: Annotated[list[str] | None, Option(metavar="TEXT", help="A column heading. Repeat for each model.")] = None,
    label: Annotated[list[str] | None, Option(metavar="TERM=TEXT", help="Rename a coefficient. Repeatable.")] = None,
    level: Annotated[
        float | None, Option(help="Show confidence intervals at this level instead of standard errors.")
    ] = None,
    stars: Annotated[bool, Option(help="Add significance stars.")] = True,
    star: Annotated[list[float] | None, Option(metavar="P", help="A p-value threshold for a star. Repeatable.")] = None,
    keep: Annotated[list[str] | None, Option(metavar="TERM", help="Show only this term. Repeatable.")] = None,
    drop: Annotated[list[str] | None, Option(metavar="TERM", help="Omit this term. Repeatable.")] = None,
    digits: Annotated[int, Option(help="The number of significant digits.")] = 3,
    output_path: Annotated[
        Path | None, Option("-o", "--out", metavar="FILE", help="A .txt, .md, .tex, .html or .xlsx file.")
    ] = None,
) -> None:
    """Create a regression table with one column for each saved model.

    \b
    Example:
      fitline table small.json large.json --label 'area=Floor area' -o models.tex
    """
    validate_output_paths(model_paths, output_path)
    labels = {}
    for assignment in label or ():
        term, _, label_text = assignment.rpartition("=")
        labels[term] = label_text
    models = [fl.load(path) for path in model_paths]
    regression_table = fl.table(
        models,
        names=name,
        labels=labels,
        level=level,
        stars=stars and (star or True),
        digits=digits,
        keep=keep or None,
        drop=drop or (),
    )
    if output_path:
        regression_table.write(output_path)
    else:
        print_result(regression_table)


def run_anova(model_paths: _ModelsArgument, json: JsonOption = False) -> None:
    """Test nested models, each against the previous one.

    \b
    Example:
      fitline anova small.json large.json
    """
    models = [fl.load(path) for path in model_paths]
    result = fl.anova(*models)
    if json:
        print_json(result)
    else:
        print_result(fl.text.format_table(result))
