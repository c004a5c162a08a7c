"""Score candidate models from sufficient statistics, at a cost that is independent of the row count."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import chain, combinations

import numpy as np

from fitline.arrays import Floats, Ints, Mask
from fitline.design.accumulation import LevelStatistics, select_design_columns
from fitline.design.design import Design, TermComponent
from fitline.design.design_spec import DesignSpec, build_design_spec
from fitline.design.folds import FoldAssignment
from fitline.estimators.elastic_net import FoldCovariances
from fitline.formula.expression import Node, get_input_columns, make_column_node, walk_postorder
from fitline.formula.operations import get_operation
from fitline.formula.terms import Term
from fitline.linalg.covariance_factor import CovarianceFactor, compute_correlations, compute_standard_deviations
from fitline.linalg.sufficient_statistics import SufficientStatistics
from fitline.linalg.sweep import Sweep

_MIN_COLUMNS_TO_MERGE_FOLDS = 250
_MIN_PARTITIONS_TO_MERGE = 8
_MIN_RELATIVE_RSS = 1e-13  # Relative to the target variance. A smaller residual sum of squares is rounding error.
_AIC_COLUMN_PENALTY = 2.0


@dataclass(frozen=True)
class SearchSpace:
    """The scaled Gram matrices of all candidate columns, with the target last.

    A score has shape (fold_count,) and sums to the criterion. With folds, it is the held-out squared error. Without
    folds, fold_count is 1 and the score is row_count·log(RSS) + column_penalty·column_count.

    Attributes:
        term_columns: The column indices of each term.
        prerequisites: For each term, the terms that a model must also contain.
        train_grams: Shape (fold_count, column_count + 1, column_count + 1).
        test_grams: The same shape, or None if the criterion is AIC or BIC.
        column_penalty: The information criterion's penalty per estimated column.
        target_variance: The factor by which the target's entry in each matrix was divided.
    """

    term_columns: Sequence[Ints]
    prerequisites: Sequence[frozenset[int]]
    train_grams: Floats
    test_grams: Floats | None
    row_count: float
    column_penalty: float
    target_variance: float

    def with_ridge(self, strength: float) -> "SearchSpace":
        """Return a copy with `strength` added to the feature diagonal of every training matrix."""
        train_grams = self.train_grams.copy()
        feature_indices = np.arange(train_grams.shape[1] - 1)
        train_grams[:, feature_indices, feature_indices] += strength
        return replace(self, train_grams=train_grams)

    def get_columns(self, terms: Iterable[int]) -> Ints:
        """Return the column indices of `terms`, in formula order."""
        return np.concatenate([np.empty(0, dtype=np.intp), *(self.term_columns[term] for term in sorted(terms))])

    def create_sweep(self, terms: Iterable[int]) -> Sweep:
        """Sweep the columns of `terms` into the training matrices."""
        return Sweep.from_swept_columns(self.train_grams, self.get_columns(terms))

    def score_model(self, sweep: Sweep) -> Floats:
        """Compute the score of the model that is swept in."""
        return self._score_candidates(sweep.matrix[:, None, -1], sweep.is_swept[:, None])[:, 0]

    def score_moves(self, sweep: Sweep, terms: Sequence[int], *, enter: bool) -> dict[int, Floats]:
        """Compute the score after adding (if `enter`) or dropping each of `terms`.

        Terms with the same column count are evaluated in one vectorized sweep.
        """
        if not terms:
            return {}
        column_counts = {len(self.term_columns[term]) for term in terms}
        groups = [[term for term in terms if len(self.term_columns[term]) == count] for count in column_counts]
        outcomes = (
            sweep.evaluate_candidates(np.array([self.term_columns[term] for term in group]), enter=enter)
            for group in groups
        )
        target_rows, is_swept = (np.concatenate(arrays, axis=1) for arrays in zip(*outcomes, strict=True))
        score_by_term = dict(zip(chain(*groups), self._score_candidates(target_rows, is_swept).T, strict=True))
        return {term: score_by_term[term] for term in terms}

    def _score_candidates(self, target_rows: Floats, is_swept: Mask) -> Floats:
        """Compute scores of shape (fold_count, candidate_count).

        Args:
            target_rows: The last row of each swept matrix, shape (fold_count, candidate_count, column_count + 1).
            is_swept: Whether each column is in the model, with the same shape.
        """
        if self.test_grams is None:
            ranks = is_swept.sum(axis=2)
            residual_sums = target_rows[..., -1].clip(_MIN_RELATIVE_RSS)
            criteria = self.row_count * np.log(residual_sums) + self.column_penalty * ranks
            return np.where((ranks < self.row_count - 2) | (ranks == 0), criteria, np.inf)
        residual_weights = np.where(is_swept, -target_rows, 0.0)
        residual_weights[..., -1] = 1.0
        errors: Floats = np.einsum("fck,fck->fc", residual_weights @ self.test_grams, residual_weights)
        return errors.clip(_MIN_RELATIVE_RSS)

    def restrict_to_terms(self, terms: frozenset[int]) -> "SearchSpace":
        """Return a copy with only the columns of `terms`, for a search that adds no other term."""
        retained_columns = self.get_columns(terms)
        indices = np.append(retained_columns, -1)
        term_columns = [
            np.searchsorted(retained_columns, columns) if term in terms else columns[:0]
            for term, columns in enumerate(self.term_columns)
        ]
        train_grams = self.train_grams.take(indices, axis=1).take(indices, axis=2)
        test_grams = None if self.test_grams is None else self.test_grams.take(indices, axis=1).take(indices, axis=2)
        return replace(self, term_columns=term_columns, train_grams=train_grams, test_grams=test_grams)

    def convert_to_criterion(self, score: Floats, likelihood_constant: float) -> float:
        """Convert a score to the held-out RMSE on the formula's scale, or to AIC or BIC."""
        if self.test_grams is None:
            return float(score.sum()) + likelihood_constant
        return math.sqrt(float(score.sum()) * self.target_variance)


class SearchDesignSpec(DesignSpec):
    """A design spec that encodes every level of each categorical main effect if there is no intercept.

    Any such term may be the first of a candidate model, which needs a column for every level.
    """

    def _get_coded_levels(
        self, node: Node, component: TermComponent, earlier_factor_sets: list[frozenset[Node]]
    ) -> list[str]:
        needs_all_levels = not self.design.formula.has_intercept and component.factors == (node,)
        return super()._get_coded_levels(node, component, [] if needs_all_levels else earlier_factor_sets)

    @staticmethod
    def from_observed_levels(design: Design, level_statistics: LevelStatistics) -> "SearchDesignSpec":
        """Encode the levels that occur in `level_statistics`."""
        return SearchDesignSpec(design, build_design_spec(design, level_statistics.level_counts).level_counts)


@dataclass(frozen=True)
class FoldStatistics:
    """One fold's training and test statistics of all candidate columns.

    `standard_deviations` are computed over all rows of the search, shape (column_count + 1,), with the target last.
    """

    train: SufficientStatistics
    test: SufficientStatistics
    test_partition: int
    standard_deviations: Floats

    def factor_columns(self, columns: Ints) -> FoldCovariances:
        """Factor `columns`, to tune a penalty on the scale at which the search and its result apply it."""
        keys = [self.train.keys[index] for index in (0, *(columns + 1), -1)]
        train_factor = CovarianceFactor.from_statistics(self.train.select_columns(keys))
        test_factor = CovarianceFactor.from_statistics(self.test.select_columns(keys))
        scales = self.standard_deviations[np.append(columns, -1)]
        return FoldCovariances(train_factor, test_factor, self.test.row_count, self.test_partition, scales)


@dataclass(frozen=True)
class SearchData:
    """The sufficient statistics that one search may use: of each partition, and of all partitions merged."""

    design_spec: DesignSpec
    partitions: Mapping[int, LevelStatistics]
    merged: LevelStatistics
    assignment: FoldAssignment

    def compute_folds(self) -> list[FoldStatistics]:
        """Compute the statistics of the folds within these partitions."""
        standard_deviations = compute_standard_deviations(self._align_statistics(self.merged))
        return [
            FoldStatistics(
                self._align_statistics(training),
                self._align_statistics(self.partitions[test_partition]),
                test_partition,
                standard_deviations,
            )
            for test_partition, training in self.assignment.iter_training_statistics(self.partitions)
        ]

    def _align_statistics(self, level_statistics: LevelStatistics) -> SufficientStatistics:
        return select_design_columns(level_statistics, self.design_spec)

    def reduce_fold_count(self) -> "SearchData":
        """Merge the partitions in pairs if there are many columns, as search time is proportional to the fold count."""
        is_small = (
            len(self.design_spec.column_keys) < _MIN_COLUMNS_TO_MERGE_FOLDS
            or len(self.partitions) < _MIN_PARTITIONS_TO_MERGE
        )
        if is_small or self.assignment.is_forward_chaining:
            return self
        ordered = [self.partitions[index] for index in sorted(self.partitions)]
        pairs = (reduce(LevelStatistics.merge, ordered[start : start + 2]) for start in range(0, len(ordered), 2))
        return replace(self, partitions=dict(enumerate(pairs)))

    def build_space(self, criterion: str, folds: Sequence[FoldStatistics] = ()) -> SearchSpace:
        """Build a space that scores by cross-validation if there are `folds`, and otherwise by `criterion`."""
        statistics = self._align_statistics(self.merged)
        formula = self.design_spec.design.formula
        magnitudes = compute_standard_deviations(statistics)
        if not formula.has_intercept:
            magnitudes = np.hypot(magnitudes, statistics.means[1:])
        scales = np.where(magnitudes > 0, magnitudes, np.inf)
        compute_gram = partial(_compute_scaled_gram, scales=scales, has_intercept=formula.has_intercept)
        test_grams = None
        if folds:
            test_weight = sum(fold.test.total_weight for fold in folds)
            train_grams = np.array([compute_gram(fold.train, fold.train) for fold in folds])
            test_grams = np.array(
                [compute_gram(fold.test, fold.train) * (fold.test.total_weight / test_weight) for fold in folds]
            )
        else:
            train_grams = np.array([compute_gram(statistics, statistics)])
        return SearchSpace(
            term_columns=[columns - 1 for columns in self.design_spec.term_column_indices],
            prerequisites=_find_prerequisites(formula.terms),
            train_grams=train_grams,
            test_grams=test_grams,
            row_count=statistics.row_count,
            column_penalty=math.log(statistics.row_count) if criterion == "bic" else _AIC_COLUMN_PENALTY,
            target_variance=float(magnitudes[-1]) ** 2,
        )


def _compute_scaled_gram(
    statistics: SufficientStatistics, training: SufficientStatistics, scales: Floats, has_intercept: bool
) -> Floats:
    """Compute the mean cross-products of columns / `scales`, centered on the `training` means if `has_intercept`."""
    correlations, standard_deviations = compute_correlations(statistics)
    means = statistics.means - training.means if has_intercept else statistics.means
    offsets = means[1:] / scales
    scaled_deviations = standard_deviations / scales
    gram: Floats = correlations * np.outer(scaled_deviations, scaled_deviations) + np.outer(offsets, offsets)
    return gram


def _find_prerequisites(terms: Sequence[Term]) -> list[frozenset[int]]:
    """Find each term's prerequisites: an interaction's lower-order terms, and a learned curve's linear term."""
    index_by_factors = {frozenset(term): index for index, term in enumerate(terms)}
    prerequisites = []
    for term in terms:
        required = [frozenset(factors) for order in range(1, len(term)) for factors in combinations(term, order)]
        is_learned = any(
            get_operation(node).learn_values and node.op != "spline"
            for factor in term
            for node in walk_postorder(factor)
        )
        if is_learned:
            required += [frozenset([make_column_node(name)]) for name in get_input_columns(*term)]
        prerequisites.append(frozenset(index_by_factors[key] for key in required if key in index_by_factors))
    return prerequisites
