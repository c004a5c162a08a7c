"""`Model`, the public wrapper of a `FittedModel`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import polars as pl
from numpy.typing import ArrayLike

from fitline.api.arguments import WeightsArgument, open_weighted_table
from fitline.api.diagnostics import DiagnosticsMixin
from fitline.api.postestimation import PostEstimationMixin
from fitline.backends.registry import Data
from fitline.caching import cached_property
from fitline.design.lags import get_source_columns
from fitline.errors import warn
from fitline.estimators.gradient_descent import build_history_frame
from fitline.estimators.penalties import ElasticNet
from fitline.fitting.update import update_fit
from fitline.formula.parser import parse_lag
from fitline.habits import suggest_equivalent
from fitline.options.choices import SqlDialect
from fitline.output import PathLike, expand_home_directory
from fitline.postestimation.random_effects import compute_conditional_modes, compute_variance_components
from fitline.postestimation.statistics import (
    Stats,
    compute_coefficient_table,
    compute_fixed_effects_table,
    compute_stats,
    get_named_estimates,
)
from fitline.reporting import sentences
from fitline.reporting.notes import collect_notes
from fitline.reporting.prediction_error import Miss
from fitline.reporting.summary import Summary, summarize_training
from fitline.results.fitted_model import FittedModel
from fitline.results.redaction import redact_model
from fitline.scores import Validation, build_validation
from fitline.serialization.disclosure import explain_disclosure
from fitline.serialization.model_file import save_fit
from fitline.serialization.sql_query import build_prediction_query
from fitline.specification.model_spec import ModelSpec
from fitline.text.display import DisplayText
from fitline.text.pages import render_template
from fitline.validation import validate_fraction


@dataclass(frozen=True, eq=False, repr=False)
class Model(PostEstimationMixin, DiagnosticsMixin):
    """A linear model, as returned by `fit`, `select`, `line` and `load`. Print it for a summary.

    It is immutable and does not store the training data, so methods that need data take it as an argument. They share
    the arguments below, and raise `DataError` if the data lacks one of the model's columns or has an unparseable value.

    - `data`: the data, in any form that `fit` accepts. The columns of an array are the model's features, in order.
    - `y`: the target's values, if `data` has only the features.
    - `weights`, `counts`: as in `fit`. They default to the columns used in training.

    Example:
        >>> model = fl.fit(houses, "price ~ area")
        >>> round(model.coef["area"]), model.predict({"area": [100]}).round(-3).tolist()
        (1647, [211000.0])
    """

    _fit: FittedModel
    _source_path: Path | None = None  # the file from which this model, or the one that it updates, was loaded

    @property
    def input_columns(self) -> list[str]:
        """The names of the data columns that the model uses in any role, including the target.

        Example:
            >>> fl.fit(houses, "log(price) ~ area + zone").input_columns
            ['price', 'area', 'zone']
        """
        design = self._fit.design
        names = [*design.schemas, *design.weighting.column_names, *design.timeline.column_names]
        return list(dict.fromkeys(get_source_columns(names, lambda name: None if parse_lag(name) else name)))

    @property
    def coef(self) -> dict[str, float]:
        """The coefficients by name, "Intercept" first. An aliased (collinear) column has NaN."""
        return get_named_estimates(self._fit)

    @property
    def equation(self) -> str:
        """The regression equation as text, such as `y = -1.4 + 1.8·x`."""
        return sentences.format_equation(self._fit)

    @property
    def formula(self) -> str:
        """The fitted terms, as a formula that `fit` accepts."""
        return str(self._fit.design.formula)

    @property
    def spec(self) -> ModelSpec:
        """The model's `ModelSpec`. Pass it to `fit` to fit the same specification to other data."""
        return self._fit.spec

    @property
    def notes(self) -> list[str]:
        """One sentence for each automatic decision in parsing, preprocessing and fitting."""
        return [note.text for note in collect_notes(self._fit)]

    @property
    def penalty(self) -> ElasticNet | None:
        """The penalty with the strength that was used, or None."""
        return self._fit.result.penalty

    @cached_property
    def stats(self) -> Stats:
        """Goodness-of-fit statistics, such as R², the residual standard deviation, F and AIC."""
        return compute_stats(self._fit)

    @property
    def history(self) -> pl.DataFrame | None:
        """After gradient descent: the cost, learning rate, gradient and coefficients by epoch.

        Epoch 0 has the initial values.
        """
        trace = self._fit.result.descent
        if not trace:
            return None
        return build_history_frame(trace.history, self._fit.design_spec, self._fit.solution.is_estimated)

    @property
    def absorbed(self) -> pl.DataFrame | None:
        """The absorbed fixed effects, if any: `factor, level, effect, n`.

        A row's prediction is the sum of its fixed effects and the linear predictor of the other terms.
        """
        return compute_fixed_effects_table(self._fit)

    @property
    def variance_components(self) -> pl.DataFrame | None:
        """A mixed model's `group, term, other_term, covariance`, or None. `other_term` is null for a variance."""
        return compute_variance_components(self._fit)

    @property
    def random_effects(self) -> pl.DataFrame | None:
        """A mixed model's conditional modes as `group, level, term, estimate, std_error`, or None."""
        return compute_conditional_modes(self._fit)

    @property
    def ar_coefficients(self) -> tuple[float, ...]:
        """The autoregressive coefficients of the errors, from lag 1. It is empty without `correlation`."""
        return self._fit.result.ar_coefficients

    @property
    def instruments(self) -> pl.DataFrame | None:
        """The tests of instrument strength, endogeneity and overidentification: `test, column, statistic, p_value`.

        None for a model without instruments.
        """
        tests = self._fit.instrument_tests
        if not tests:
            return None
        records = [
            {"test": test.test, "column": test.column, "statistic": test.statistic, "p_value": test.p_value}
            for test in tests
            if not test.instrument
        ]
        return pl.DataFrame(records).with_columns(pl.col("column").replace("", None))

    @property
    def first_stage(self) -> pl.DataFrame | None:
        """The instruments' first-stage coefficients: `column, instrument, estimate, std_error, p_value`, or None."""
        records = [
            (test.column, test.instrument, test.statistic, test.std_error, test.p_value)
            for test in self._fit.instrument_tests
            if test.instrument
        ]
        names = ["column", "instrument", "estimate", "std_error", "p_value"]
        return pl.DataFrame(records, names, orient="row") if records else None

    if not TYPE_CHECKING:  # A type checker would otherwise accept every attribute.

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(f"A model has no attribute `{name}`. {suggest_equivalent('attribute', name)}".strip())

    @property
    def selection(self) -> pl.DataFrame | None:
        """After `select`: each model that the search visited, with its value of the selection criterion."""
        search = self._fit.result.selection
        if search is None:
            return None
        score_column = "cv_rmse" if search.criterion == "cv" else search.criterion
        records = [
            {"change": step.change, "terms": step.terms, score_column: step.score, "chosen": step.chosen}
            for step in search.steps
        ]
        return pl.DataFrame(records)

    @property
    def validation(self) -> Validation | None:
        """After `select`: the nested cross-validation scores. The search is repeated in each outer fold."""
        search = self._fit.result.selection
        return build_validation(search.scores, search.fold_scores) if search else None

    def summary(self, *, full: bool = False, level: float = 0.95, miss: Miss | None = None) -> str:
        """Summarize the model, as `print` does.

        Args:
            full: Show every coefficient and the full text of every note, without truncation.
            level: The confidence level, between 0 and 1.
            miss: The result of `expected_miss`, to show instead of the training error.

        Returns:
            The text.

        Example:
            >>> model.summary().splitlines()[1]
            '400 rows used, none dropped.'
        """
        validate_fraction("level", level)
        prediction_error_text = str(miss) if miss else ""
        summary = Summary.from_fit(self._fit, full=full, level=level, prediction_error_text=prediction_error_text)
        return DisplayText(summary)

    def training_summary(self, *, full: bool = False) -> str:
        """Summarize the training progress: the cost by epoch of gradient descent, or the steps of a search.

        Args:
            full: Show every step of a long search.

        Returns:
            The text, which is empty for a model that used neither.

        Example:
            >>> fl.fit(houses, "price ~ area", solver=fl.GradientDescent(0.5)).training_summary().splitlines()[0]
            'Cost by epoch'
        """
        return DisplayText(summarize_training(self._fit, full=full))

    def coefficients(self, level: float = 0.95) -> pl.DataFrame:
        """Tabulate the coefficients with standard errors, tests and intervals, which are NaN if unavailable.

        Args:
            level: The confidence level, between 0 and 1.

        Returns:
            `term, estimate, std_error, statistic, p_value, ci_low, ci_high, standardized`.

        Example:
            >>> model.coefficients().filter(term="area")["p_value"].item() < 0.001
            True
        """
        validate_fraction("level", level)
        return compute_coefficient_table(self._fit, level)

    def update(
        self, data: Data, y: ArrayLike | None = None, *, weights: WeightsArgument = None, counts: WeightsArgument = None
    ) -> "Model":
        """Update the model with new rows, without access to the original training data.

        Args:
            data, y, weights, counts: The new rows; see `Model`.

        Returns:
            A new model, equal to one fitted to the original and new rows together.

        Raises:
            FitlineError: An exact update is impossible, as with learned knots, robust standard errors, a penalty or
                a search.

        Example:
            >>> fl.fit(houses[:300], "price ~ area").update(houses[300:]).stats.n
            400
        """
        fit, table = open_weighted_table(self._fit, data, y, weights, counts)
        return replace(create_model(update_fit(fit, table)), _source_path=self._source_path)

    def to_sql(
        self, table: str, *, dialect: SqlDialect = "duckdb", schema: str | None = None, name: str = "prediction"
    ) -> str:
        """Generate a SQL query that computes predictions for a database table.

        Args:
            table: The table's name.
            dialect: The SQL dialect.
            schema: The table's schema.
            name: The name of the prediction column.

        Returns:
            A SELECT of the table's columns and the prediction, which is NULL where `predict` returns NaN.

        Raises:
            FitlineError: A name or a term cannot be written as SQL.

        Example:
            >>> model.to_sql("houses", dialect="sqlite").splitlines()[-1]
            'FROM "houses" AS t'
        """
        qualified_name = (table,) if schema is None else (schema, table)
        return build_prediction_query(self._fit.predictor, dialect, qualified_name, name)

    def save(self, path: PathLike, *, sums: bool | None = None) -> None:
        """Write the model as JSON, which `fl.load` reads in this release and every later one.

        Args:
            path: The file to write.
            sums: Whether to save the sufficient statistics (sums over the rows) that `update` needs. By default they
                are saved unless they would disclose an individual row, in which case a warning is issued, or unless
                `path` is the file that they were loaded from. Unless `sums` is True, the statistics of a row that is
                alone in its level are omitted too, and that level has no standard error after loading.

        Raises:
            FitlineError: The file cannot be written.

        Example:
            >>> model.save("model.json")
        """
        fit = self._fit
        disclosure_reason = explain_disclosure(fit) if sums is None else ""
        if disclosure_reason and expand_home_directory(path).resolve() == self._source_path:
            warn(
                f"{path} keeps the sums that it had, although they now disclose an individual row "
                f"({disclosure_reason}). Before sharing it, save a copy with sums=False (--no-sums)."
            )
            sums = True
        elif disclosure_reason:
            warn(
                "The saved model cannot be updated: its sums were omitted, because these sufficient statistics "
                f"would disclose an individual row ({disclosure_reason}). To save them, use sums=True (--sums)."
            )
            sums = False
        if sums is False:
            fit = replace(fit, result=replace(fit.result, update_state=None))
        save_fit(fit if sums else redact_model(fit), path)

    def _repr_html_(self) -> str:
        return render_template("notebook.html", summary=Summary.from_fit(self._fit))

    def __repr__(self) -> str:
        return self.summary()


def create_model(fit: FittedModel) -> Model:
    """Wrap a newly fitted model in a `Model`, and issue the warnings among its notes."""
    for note in collect_notes(fit):
        if note.is_warning:
            warn(note.summary_text or note.text)
    return Model(fit)
