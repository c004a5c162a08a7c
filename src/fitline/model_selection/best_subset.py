"""Exact best-subset selection by branch and bound (Furnival and Wilson, 1974).

No subset has a smaller residual sum of squares (RSS) than its superset, so a branch is pruned if its largest model is
already worse than the best known model of every size in it. The cost is still exponential, hence `MAX_TERMS`.
"""

from dataclasses import dataclass, field

import numpy as np

from fitline.arrays import Floats, Ints
from fitline.linalg.sweep import Sweep
from fitline.model_selection.search_space import SearchSpace

MAX_TERMS = 25
_RIDGE_JITTER = 1e-10  # Allows aliased columns to be swept in.
_MAX_EXPONENT = 300  # Prevents overflow in the exponentiated information criterion.


@dataclass(frozen=True)
class _BestSubsets:
    """The smallest RSS found so far and its terms, both indexed by column count."""

    space: SearchSpace
    rss_by_size: Floats
    terms_by_size: dict[int, frozenset[int]] = field(default_factory=dict)

    def record_subset(self, terms: frozenset[int], column_count: int, rss: float) -> None:
        """Store `terms` if they improve on the best subset of their size and include their prerequisites."""
        if rss < self.rss_by_size[column_count] and all(self.space.prerequisites[term] <= terms for term in terms):
            self.rss_by_size[column_count] = rss
            self.terms_by_size[column_count] = terms

    def can_improve(self, rss_bound: float, min_column_count: int) -> bool:
        """Return whether a branch with these lower bounds on RSS and size may contain a better subset."""
        penalty = self.space.column_penalty
        row_count = self.space.row_count
        if not penalty:
            return bool(rss_bound < np.minimum.accumulate(self.rss_by_size)[min_column_count])
        sizes = np.arange(len(self.rss_by_size)).clip(max=_MAX_EXPONENT * row_count / penalty)
        penalty_factors = np.exp(penalty / row_count * sizes)
        best_penalized_rss = (self.rss_by_size * penalty_factors)[: max(1, int(row_count) - 2)].min()
        return bool(rss_bound * penalty_factors[min_column_count] < best_penalized_rss)


def find_best_subsets(space: SearchSpace) -> list[frozenset[int]]:
    """Find the subset with the smallest RSS for each column count.

    With AIC or BIC, the result may be suboptimal for sizes that cannot minimize the criterion.
    """
    column_count = space.train_grams.shape[1] - 1
    best = _BestSubsets(space, np.full(column_count + 1, np.inf))
    matrix = Sweep.from_swept_columns(space.with_ridge(_RIDGE_JITTER).train_grams, np.arange(column_count)).matrix[0]
    terms = [term for term, columns in enumerate(space.term_columns) if len(columns)]
    _search_branch(best, matrix, frozenset(terms), column_count, terms)
    return [best.terms_by_size[size] for size in sorted(best.terms_by_size)]


def _search_branch(
    best: _BestSubsets, matrix: Floats, terms: frozenset[int], column_count: int, droppable_terms: list[int]
) -> None:
    """Visit `terms` and its subsets that omit some `droppable_terms`. `matrix` is swept on all of `terms`."""
    best.record_subset(terms, column_count, float(matrix[-1, -1]))
    term_columns = best.space.term_columns
    rss_without = {term: _compute_rss_without(matrix, term_columns[term]) for term in droppable_terms}
    # The term whose removal increases the RSS most gets the largest branch, which is then likely to be pruned.
    ordered_terms = sorted(droppable_terms, key=lambda term: -rss_without[term])
    min_column_count = column_count
    # Visiting the most promising branches first tightens the bounds early.
    for index, term in reversed(list(enumerate(ordered_terms))):
        columns = term_columns[term]
        min_column_count -= len(columns)
        if best.can_improve(rss_without[term], min_column_count):
            reduced = _sweep_out(matrix, columns, slice(None))
            _search_branch(best, reduced, terms - {term}, column_count - len(columns), ordered_terms[index + 1 :])


def _compute_rss_without(matrix: Floats, columns: Ints) -> float:
    if len(columns) > 1:
        return float(_sweep_out(matrix, columns, np.array([-1]))[0, 0])
    column = columns[0]
    return float(matrix[-1, -1] - matrix[column, -1] ** 2 / matrix[column, column])


def _sweep_out(matrix: Floats, columns: Ints, output_indices: Ints | slice) -> Floats:
    """Sweep out `columns` and return the submatrix at `output_indices`. The entries of `columns` become invalid."""
    pivot_rows = matrix[columns]
    if len(columns) == 1:
        multipliers = pivot_rows[:, output_indices] / pivot_rows[0, columns[0]]
    else:
        multipliers = np.linalg.solve(pivot_rows[:, columns], pivot_rows[:, output_indices])
    reduced: Floats = matrix[output_indices][:, output_indices] - pivot_rows[:, output_indices].T @ multipliers
    return reduced
