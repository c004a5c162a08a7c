"""Cluster-robust covariance: the sandwich estimator, its bias-reduced form, and the jackknife."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from fitline.covariance.base import CovarianceEstimator, explain_unidentified_variance
from fitline.covariance.cluster_auto import correct_small_sample_bias
from fitline.covariance.cluster_meat import ClusterMeat, compute_cluster_meat
from fitline.covariance.jackknife import compute_jackknife_covariance
from fitline.covariance.matrix import Covariance
from fitline.data.table import Table
from fitline.errors import FitlineError, Note, Unavailable, format_count, format_phrase_list, validate_choice
from fitline.estimators.base import Estimator, EstimatorResult, RegressionProblem
from fitline.estimators.capabilities import EstimatingEquations

_MIN_SANDWICH_CLUSTER_COUNT = 30
_MAX_CLUSTERING_DIMENSIONS = 3


@dataclass(frozen=True)
class Cluster:
    """Standard errors for errors that are correlated within clusters, such as the years of one firm. Pass it as `se=`.

    Args:
        column: The column whose values are the clusters, or up to three columns for multiway clustering.
        kind: "auto" uses the sandwich if there are many clusters of similar influence, and otherwise its bias-reduced
            form (CR2) with Bell-McCaffrey degrees of freedom. "sandwich" is always CV1, as in Stata and fixest.
            "jackknife" omits each cluster in turn (CV3).

    Raises:
        FitlineError: `column` has no names or more than three, or more than one with kind="jackknife".

    Example:
        >>> "clustered by age" in fl.fit(houses, "price ~ area", se=fl.Cluster("age")).summary()
        True
    """

    column: str | Sequence[str]
    kind: Literal["auto", "sandwich", "jackknife"] = "auto"

    def __post_init__(self) -> None:
        validate_choice("kind", self.kind, ("auto", "sandwich", "jackknife"))
        if not isinstance(self.column, Sequence) or not all(isinstance(name, str) for name in self.columns):
            raise FitlineError(
                f"`column` must be a column name or a list of column names; got {type(self.column).__name__}."
            )
        max_column_count = 1 if self.kind == "jackknife" else _MAX_CLUSTERING_DIMENSIONS
        if not 1 <= len(self.columns) <= max_column_count:
            raise FitlineError(
                "`column` must name one to three columns, or exactly one with kind='jackknife'; "
                f"got column={self.column!r} with kind={self.kind!r}."
            )

    @property
    def columns(self) -> tuple[str, ...]:
        """The distinct cluster columns, in order."""
        return (self.column,) if isinstance(self.column, str) else tuple(dict.fromkeys(self.column))


@dataclass(frozen=True)
class ClusterSandwich(CovarianceEstimator):
    """The one-way or multiway cluster-robust sandwich estimator (CV1)."""

    columns: tuple[str, ...]
    should_warn_of_few_clusters: bool = True

    @property
    def cluster_columns(self) -> tuple[str, ...]:
        return self.columns

    def compute_meat(
        self, table: Table, equations: EstimatingEquations, classical: Covariance, row_count: float
    ) -> Covariance:
        return self._describe_sandwich(compute_cluster_meat(table, equations, classical, row_count, self.columns))

    def _describe_sandwich(self, sandwich: ClusterMeat) -> Covariance:
        meat = sandwich.covariance
        cluster_counts = sandwich.cluster_counts
        notes = list(meat.notes)
        if self.should_warn_of_few_clusters and min(cluster_counts) < _MIN_SANDWICH_CLUSTER_COUNT:
            text = (
                f"With only {min(cluster_counts)} clusters (under {_MIN_SANDWICH_CLUSTER_COUNT}), clustered "
                "standard errors tend to be too small. Use se=fl.WildBootstrap(column) (--se wild), or "
                "fl.Cluster(column, kind='jackknife') (--se jackknife)."
            )
            notes.append(Note(text, is_warning=True))
        notes.extend(explain_unidentified_variance(meat, self.columns))
        return replace(meat, label=_format_label(self.columns, cluster_counts), notes=tuple(notes))


@dataclass(frozen=True)
class ClusterAuto(ClusterSandwich):
    """The sandwich estimator where it is valid, and otherwise the bias-reduced estimator (CR2)."""

    def compute_meat(
        self, table: Table, equations: EstimatingEquations, classical: Covariance, row_count: float
    ) -> Covariance:
        sandwich = compute_cluster_meat(table, equations, classical, row_count, self.columns)
        meat = correct_small_sample_bias(table, equations, sandwich, self.columns, row_count)
        if meat is None:
            meat = self._describe_sandwich(sandwich)
            return replace(meat, label=f"{meat.label}, by sandwich")
        label = f"{_format_label(self.columns, sandwich.cluster_counts)}, bias-reduced (CR2, Bell-McCaffrey df)"
        return replace(meat, label=label, notes=(*meat.notes, *explain_unidentified_variance(meat, self.columns)))


@dataclass(frozen=True)
class ClusterJackknife(ClusterSandwich):
    """The cluster jackknife (CV3). Auxiliary regressions use the sandwich estimator."""

    def estimate(
        self, problem: RegressionProblem, result: EstimatorResult, estimator: Estimator
    ) -> Covariance | Unavailable:
        equations = result.estimating_equations
        if not equations or not equations.scale > 0:
            return super().estimate(problem, result, estimator)
        covariance, cluster_count = compute_jackknife_covariance(problem, result, equations, self.columns[0], estimator)
        label = f"{_format_label(self.columns, [cluster_count])}, by jackknife"
        return replace(covariance, label=label, notes=explain_unidentified_variance(covariance, self.columns))


def create_cluster_covariance(options: Cluster) -> CovarianceEstimator:
    """Create the covariance estimator for the `kind` of a `Cluster`."""
    estimator_types = {"auto": ClusterAuto, "sandwich": ClusterSandwich, "jackknife": ClusterJackknife}
    return estimator_types[options.kind](options.columns)


def _format_label(columns: Sequence[str], cluster_counts: Sequence[int]) -> str:
    dimensions = [
        f"{name} ({format_count(count, 'cluster')})" for name, count in zip(columns, cluster_counts, strict=True)
    ]
    return f"clustered by {format_phrase_list(dimensions)}"
