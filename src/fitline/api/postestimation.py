"""The post-estimation methods of `Model`: tests, marginal effects and means, importance and inverse prediction."""

from collections.abc import Mapping
from typing import Literal

import polars as pl
from numpy.typing import ArrayLike

from fitline.api.arguments import WeightsArgument, open_model_table, open_weighted_table, validate_weight_alignment
from fitline.backends.registry import Data
from fitline.covariance.contrast import warn_non_estimable
from fitline.covariance.matrix import WaldTest
from fitline.data.table import Table
from fitline.design.design import Weighting
from fitline.diagnostics.collinearity import compute_vif_table
from fitline.errors import DataError
from fitline.options.choices import Adjustment, Comparison
from fitline.postestimation.anova import compute_anova_table
from fitline.postestimation.event_study import compute_event_study, compute_pre_trend_test
from fitline.postestimation.hypotheses import compute_wald_test, estimate_expressions
from fitline.postestimation.importance import compute_importance_table
from fitline.postestimation.marginal_effects import Settings, compute_effects_at, find_effect_input, list_effect_inputs
from fitline.postestimation.marginal_means import ReferenceGrid, compare_means, compute_marginal_means
from fitline.postestimation.statistics import compute_covariance_table
from fitline.prediction.inverse_prediction import compute_inverse_predictions
from fitline.results.fitted_model import FittedModel
from fitline.validation import validate_fraction, validate_number


class PostEstimationMixin:
    """The post-estimation methods of `Model`. They use the model's `se`, and return NaN for non-estimable values."""

    _fit: FittedModel

    def anova(self, type: Literal[1, 2, 3] = 2, *, residual: bool = False) -> pl.DataFrame:
        """Compute the analysis of variance, with a joint test of each term's coefficients.

        Args:
            type: The type of sums of squares. 1 adjusts each term for the preceding terms; 2 for all terms that do
                not contain it; 3 for all other terms, with factor levels weighted equally.
            residual: Append a row for the residuals.

        Returns:
            `term, df, sum_sq, f, p_value`. The tests use the model's `se`.

        Raises:
            FitlineError: The model has no standard errors.

        Example:
            >>> model.anova()["df"].to_list()
            [1, 3]
        """
        return compute_anova_table(self._fit, type, residual=residual)

    def wald_test(self, *equations: str) -> WaldTest:
        """Test linear restrictions on the coefficients jointly.

        Args:
            *equations: Such as "a = b" and "2 * c = 1", with coefficient names as in the summary.

        Returns:
            The F test, which uses the model's `se`.

        Raises:
            FitlineError: An equation is not linear or names no coefficient, or the model has no standard errors.

        Example:
            >>> model.wald_test("zone[rural] = zone[suburb]").p_value < 0.001
            True
        """
        return compute_wald_test(equations, self._fit.result, self._fit.get_covariance_or_raise("tests"))

    def estimate(self, *expressions: str, level: float = 0.95) -> pl.DataFrame:
        """Estimate functions of the coefficients, with standard errors by the delta method.

        Args:
            *expressions: Such as "a + b" or "-x / (2 * x^2)", with coefficient names as in the summary.
            level: The confidence level, between 0 and 1.

        Returns:
            `expression, estimate, std_error, p_value, ci_low, ci_high`.

        Raises:
            FormulaError: An expression is malformed, or names no coefficient.

        Example:
            >>> round(model.estimate("zone[rural] / area")["estimate"].item())
            -60
        """
        validate_fraction("level", level)
        return estimate_expressions(expressions, self._fit, level)

    def covariance(self) -> pl.DataFrame:
        """Tabulate the covariance matrix of the coefficients.

        Returns:
            `term`, and one column for each coefficient.

        Raises:
            FitlineError: The model has no standard errors.

        Example:
            >>> model.covariance().shape
            (5, 6)
        """
        return compute_covariance_table(self._fit)

    def effects(
        self,
        data: Data,
        level: float = 0.95,
        *,
        by: str | None = None,
        step: float | Mapping[str, float] | None = None,
        at: Settings | None = None,
        weights: WeightsArgument = None,
        counts: WeightsArgument = None,
    ) -> pl.DataFrame:
        """Compute the average marginal effect of each feature, on the target's original scale.

        Args:
            data, weights, counts: The data to average over; see `Model`.
            level: The confidence level, between 0 and 1.
            by: A grouping column. The effects are averaged within each group.
            step: Compute the finite difference over this increment instead of the derivative. A number applies to
                every numeric feature, and a mapping to the features that it names.
            at: Values to set features to in every row, such as {"age": [10, 40]}. Each adds a column and rows.

        Returns:
            `column, change, effect, ci_low, ci_high`: per unit of a numeric feature, and from the reference level to
            each other level of a categorical one. A log-transformed target adds the change in `percent`.

        Example:
            >>> model.effects(houses, step={"area": 10})["change"].to_list()[:2]
            ['+10', 'centre → harbour']
        """
        validate_fraction("level", level)
        table = open_model_table(self._fit, data)
        training_weighting = self._fit.design.weighting
        # Precision weights only determine which rows are included in the average, so their column is optional.
        weights_column = _match_optional_column(table, training_weighting.weight_column)
        fit = self._fit.with_design(weighting=Weighting(weights_column, training_weighting.count_column))
        needs_weights = self._fit.covariance_estimator.has_sampling_weights and training_weighting.weight_column
        if needs_weights and weights_column is None and weights is None:
            raise DataError("The effects of a survey are weighted averages. Add its weights column, or pass `weights`.")
        validate_weight_alignment(data, weights, counts)
        requested_steps = _resolve_step_sizes(fit, step)

        fit, table = open_weighted_table(fit, table, None, weights, counts, allow_missing_weights=True)
        step_sizes = {find_effect_input(fit, name).name: step_size for name, step_size in requested_steps.items()}
        effects = compute_effects_at(fit, table, level, step_sizes, by, at)
        if fit.solution.has_aliases:
            non_estimable_effects = effects.filter(pl.col("effect").is_nan())
            warn_non_estimable(non_estimable_effects["column"].to_list())
        return effects

    def means(
        self, data: Data, column: str, *, by: str | None = None, at: Settings | None = None, level: float = 0.95
    ) -> pl.DataFrame:
        """Compute the estimated marginal mean of the target at each level of a feature.

        Other numeric features are fixed at their means, and the levels of other factors are weighted equally.

        Args:
            data: The data from which the means of the numeric features are computed.
            column: The feature. A numeric one is set to each of its distinct values, or to its quartiles if it has
                more than six. "a:b" gives each cell of two features.
            by: A second feature to cross with `column`.
            at: The values at which to set features, such as {"age": [10, 40]}. Each adds a column and rows.
            level: The confidence level, between 0 and 1.

        Returns:
            The `column` and `by` columns, and `mean, std_error, ci_low, ci_high`. For a log-transformed target,
            `mean` is the median.

        Raises:
            FitlineError: `column` or `by` is not a feature of the model.

        Example:
            >>> model.means(houses, "zone")["zone"].to_list()
            ['centre', 'harbour', 'rural', 'suburb']
        """
        validate_fraction("level", level)
        return compute_marginal_means(self._create_reference_grid(data), column, by, level, at)

    def contrasts(
        self,
        data: Data,
        column: str,
        *,
        by: str | None = None,
        at: Settings | None = None,
        against: Comparison = "pairs",
        adjust: Adjustment = "tukey",
        level: float = 0.95,
    ) -> pl.DataFrame:
        """Compute contrasts between the marginal `means` of a feature's levels.

        Args:
            data, column, by, at, level: As in `means`.
            against: "pairs" compares every pair of levels, and "reference" compares each level with the first.
            adjust: The multiple-comparison adjustment of p-values and intervals. With `against="reference"`, "tukey"
                applies the Šidák correction, and "dunnett" the exact one.

        Returns:
            `contrast, estimate, std_error, p_value, ci_low, ci_high`: the later level minus the earlier one or, for
            a log-transformed target, their ratio.

        Raises:
            FitlineError: `column` or `by` is not a feature of the model.

        Example:
            >>> model.contrasts(houses, "zone")["contrast"][0]
            'harbour - centre'
        """
        validate_fraction("level", level)
        return compare_means(self._create_reference_grid(data), column, by, against, adjust, level, at)

    def compute_vif(self) -> pl.DataFrame:
        """Compute each term's variance inflation factor, generalized to terms with several columns.

        Returns:
            `term, vif, df`, where `df` is the number of columns.

        Raises:
            FitlineError: The model has a penalty, instruments or no intercept.

        Example:
            >>> model.compute_vif()["df"].to_list()
            [1, 3]
        """
        return compute_vif_table(self._fit)

    def test_pre_trends(self, column: str | None = None) -> WaldTest:
        """Test that an event study's effects before the treatment are all zero.

        Args:
            column: The period column of a term such as C(period, ref=-1):treated. Defaults to the one with a `ref`.

        Returns:
            The joint F test of the periods before the reference, which uses the model's `se`.

        Raises:
            FitlineError: The model has no such term, or no earlier period.

        Example:
            >>> fl.fit(houses, "price ~ area + C(rooms, ref=3):area").test_pre_trends().df
            2
        """
        return compute_pre_trend_test(self._fit, compute_event_study(self._fit, column))

    def importance(self, *, seed: int = 0) -> pl.DataFrame:
        """Decompose R² into Shapley values: each feature's increase in R², averaged over all feature orderings.

        Args:
            seed: The random seed for sampling orderings, which is done with more than about 15 features.

        Returns:
            `column, r2`, sorted by descending `r2`.

        Raises:
            FitlineError: The model has user-specified coefficients.

        Example:
            >>> model.importance()["column"].to_list()
            ['area', 'zone']
        """
        return compute_importance_table(self._fit, seed)

    def invert(self, values: ArrayLike, level: float = 0.95, *, weights: ArrayLike | None = None) -> pl.DataFrame:
        """Estimate the model's only feature from observed values of the target (inverse prediction, or calibration).

        Args:
            values: The observed values of the target.
            level: The confidence level, between 0 and 1.
            weights: Each observation's precision weight, such as the number of replicates that it is the mean of.

        Returns:
            `estimate, ci_low, ci_high`, with infinite limits if the slope is not significantly nonzero.

        Raises:
            FitlineError: The model does not have exactly one feature, or that feature is not numeric.

        Example:
            >>> round(fl.fit(houses, "price ~ area").invert([211_000])["estimate"].item())
            100
        """
        validate_fraction("level", level)
        return compute_inverse_predictions(self._fit, values, level, weights)

    def _create_reference_grid(self, data: Data) -> ReferenceGrid:
        table = open_model_table(self._fit, data)
        training_weighting = self._fit.design.weighting
        weights_column = _match_optional_column(table, training_weighting.weight_column)
        counts_column = _match_optional_column(table, training_weighting.count_column)
        fit = self._fit.with_design(weighting=Weighting(weights_column, counts_column))
        return ReferenceGrid.from_table(fit, table)


def _match_optional_column(table: Table, column_name: str | None) -> str | None:
    """Return the name of the matching column in `table`, or None if there is none."""
    if not column_name:
        return column_name
    return table.match_column(column_name)


def _resolve_step_sizes(fit: FittedModel, step: float | Mapping[str, float] | None) -> Mapping[str, float]:
    """Validate the `step` argument of `effects`, and return it as a step size by feature name."""
    if step is None:
        return {}
    step_sizes = step if isinstance(step, Mapping) else {feature.name: step for feature in list_effect_inputs(fit)}
    for step_size in step_sizes.values():
        validate_number("step", step_size, lambda value: value != 0, "a nonzero number")
    return step_sizes
