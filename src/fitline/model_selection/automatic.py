"""The automatic search for nonlinear terms, interactions and a penalty.

It starts from all linear terms under a tuned ridge penalty, adds a curve or an interaction only if the improvement
exceeds the cross-validation noise, and then drops the terms whose removal costs little. The inputs of curves and
products are clipped to the training range, so the model extrapolates linearly.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import combinations, islice

import numpy as np

from fitline.arrays import Floats, Ints, compute_norms, divide_or_nan
from fitline.design.accumulation import DesignStatistics
from fitline.design.design import Design
from fitline.estimators.elastic_net import FoldCovariances, build_penalty_problem, cross_validate_strengths
from fitline.estimators.penalties import ElasticNet, Lasso, Ridge
from fitline.formula.expression import Node, get_input_columns
from fitline.formula.operations import is_categorical
from fitline.formula.terms import Term
from fitline.linalg.covariance_factor import compute_correlations
from fitline.model_selection.search_space import FoldStatistics, SearchSpace
from fitline.model_selection.stepwise import Candidate, GreedySearch
from fitline.preprocessing.profile import TableProfile
from fitline.preprocessing.seasonality import select_seasonal_terms

_MAX_INTERACTING_TERMS = 10
_MAX_CURVED_COLUMNS = 40
_MAX_ADDED_TERMS = 12
_MAX_CURVE_CORRELATION = 0.98
_MAX_INTERACTION_CELLS = 24  # The product of the level counts in an interaction with a categorical column.
_CURVE_DEGREES_OF_FREEDOM = (2, 4, 8)
_MIN_ROWS_PER_CURVE_COLUMN = 15
_NEGLIGIBLE_CHANGE = 0.004  # A relative change in held-out squared error that justifies no term or penalty.
_NEGLIGIBLE_ERROR = 1e-6  # Relative to the target's variance. A smaller gain cannot repay the risk of extrapolating.
_MAX_PERIOD_LEVELS = 100
_MIN_ROWS_PER_PERIOD = 4
_MIN_LASSO_IMPROVEMENT = 5 * _NEGLIGIBLE_CHANGE
_MAX_LASSO_COLUMNS = 120  # A wider lasso path is too slow to repeat in every outer fold.
_MIN_RIDGE_STRENGTH = 1e-8
_LASSO_GRID_SIZE = 16
_RIDGE_GRID_SIZE = 41


def select_interacting_terms(design_statistics: DesignStatistics, term_count: int) -> list[int]:
    """Select, among the first `term_count` terms, the main effects that correlate most with the target."""
    design_spec = design_statistics.design_spec
    squared_correlations = np.square(compute_correlations(design_statistics.statistics)[0][-1])
    main_effects = [
        index
        for index, term in enumerate(design_spec.design.formula.terms[:term_count])
        if len(term) == 1 and (term[0].is_column or is_categorical(term[0]))
    ]
    main_effects.sort(key=lambda index: -squared_correlations[design_spec.term_column_indices[index] - 1].sum())
    return sorted(main_effects[:_MAX_INTERACTING_TERMS])


def build_candidate_terms(
    design: Design, profile: TableProfile, interacting_terms: Collection[int], level_counts: dict[Node, int]
) -> tuple[Term, ...]:
    """Build the curves, period effects, seasonal terms and interactions that `design` does not contain yet."""
    terms = design.formula.terms
    factors = [term[0] for term in terms if len(term) == 1]
    samples = {name: values[np.isfinite(values)] for name, values in profile.get_column_samples().items()}
    numeric_nodes = [node for node in factors if node.is_column and node.name in samples][:_MAX_CURVED_COLUMNS]
    candidates: list[Term] = []
    for node in _drop_collinear_columns(numeric_nodes, profile):
        minimum = profile.numeric_columns[node.name].minimum
        candidates += [(curve,) for curve in _iter_curves(node, samples[node.name], minimum, profile.row_count)]
        if design.schemas[node.name].dtype == "date" and _has_repeated_periods(samples[node.name]):
            # A knot at each date fits every period, and unlike dummies it extrapolates the trend.
            candidates.append((Node("curve", (node,), values=(len(np.unique(samples[node.name])) - 1.0,)),))
    has_seasons = design.is_automatic or any(node.op == "season" for node in factors)
    if not has_seasons:
        names = [node.name for node in numeric_nodes]
        candidates += [(node,) for node in select_seasonal_terms(profile, names, design.schemas, design.formula)]
    interacting_nodes = [terms[index][0] for index in sorted(interacting_terms)]
    candidates += [_build_interaction(left, right, level_counts) for left, right in combinations(interacting_nodes, 2)]
    existing_terms = set(map(frozenset, terms))
    return tuple(term for term in dict.fromkeys(candidates) if term and frozenset(term) not in existing_terms)


def _has_repeated_periods(dates: Floats) -> bool:
    """Return whether there are few enough dates, and enough rows of each, to estimate one effect for each date."""
    period_count = len(np.unique(dates))
    return 2 < period_count <= min(_MAX_PERIOD_LEVELS, len(dates) / _MIN_ROWS_PER_PERIOD)


def _drop_collinear_columns(nodes: Sequence[Node], profile: TableProfile) -> list[Node]:
    """Keep the first of nearly collinear columns, because their curves would cancel only within the training rows."""
    if len(nodes) < 2:
        return list(nodes)
    samples = profile.get_column_samples()
    centered = np.nan_to_num([samples[node.name] - profile.numeric_columns[node.name].mean for node in nodes])
    unit_columns = np.nan_to_num(divide_or_nan(centered, compute_norms(centered)[:, None]))
    correlations = unit_columns @ unit_columns.T
    is_duplicate = np.triu(np.abs(correlations) > _MAX_CURVE_CORRELATION, 1).any(axis=0)
    return [node for node, is_dropped in zip(nodes, is_duplicate, strict=True) if not is_dropped]


def _iter_curves(node: Node, sample: Floats, minimum: float, row_count: int) -> Iterator[Node]:
    """Yield the curves that the data supports, and a log or square root of a nonnegative column with a wide range."""
    distinct_count = len(np.unique(sample))
    sizes = [
        min(size, distinct_count - 1)
        for size in _CURVE_DEGREES_OF_FREEDOM
        if size == 2 or row_count >= _MIN_ROWS_PER_CURVE_COLUMN * size
    ]
    for size in dict.fromkeys(sizes):
        if size >= 2:
            yield Node("curve", (node,), values=(float(size),))
    if distinct_count > 3 and minimum >= 0 and sample.max() > 3 * minimum:
        yield Node("log" if minimum > 0 else "sqrt", (Node("held", (node,)),))


def _build_interaction(left: Node, right: Node, level_counts: dict[Node, int]) -> Term:
    """Build the interaction of two main effects, or an empty term if it has too many cells."""
    if not (is_categorical(left) or is_categorical(right)):
        return tuple(Node("centered", (Node("held", (node,)),)) for node in (left, right))
    cell_count = level_counts.get(left, 2) * level_counts.get(right, 2)
    return (left, right) if cell_count <= _MAX_INTERACTION_CELLS else ()


def search_terms(
    design: Design,
    space: SearchSpace,
    folds: Sequence[FoldStatistics],
    initial_term_count: int,
    interacting_terms: Collection[int],
) -> tuple[list[Candidate], ElasticNet | None]:
    """Return the search path from the first `initial_term_count` terms to the selected terms, and their penalty."""
    initial_terms = frozenset(range(initial_term_count))
    terms = design.formula.terms
    interacting_columns = {name for index in interacting_terms for name in get_input_columns(*terms[index])}
    addable_terms = [
        index
        for index in range(initial_term_count, len(terms))
        if len(terms[index]) == 1 or interacting_columns.issuperset(get_input_columns(*terms[index]))
    ]
    initial_columns = space.get_columns(initial_terms)
    ridge, _ = _tune_penalty(design, _factor_folds(folds, initial_columns), Ridge())
    max_strength = 0.5 * len(initial_columns) / space.row_count
    strength = max(_MIN_RIDGE_STRENGTH, min(ridge.strength or 0.0, max_strength))
    forward_search = GreedySearch(
        space.with_ridge(strength),
        addable_terms=addable_terms,
        should_add=lambda before, after: _is_significant_gain(before, after, len(addable_terms), space.row_count),
    )
    path = list(islice(forward_search.iter_path(initial_terms), _MAX_ADDED_TERMS + 1))
    path += _prune_terms(design, space, folds, path[-1].terms)
    if not path[-1].terms and not design.formula.has_intercept:
        path.pop()  # Without an intercept, a model needs a term.
    return path, _select_penalty(design, _factor_folds(folds, space.get_columns(path[-1].terms)))


def _is_significant_gain(score_before: Floats, score_after: Floats, candidate_count: int, row_count: float) -> bool:
    """Return whether the gain exceeds both selection noise and its standard error across folds.

    The best of many irrelevant terms gains about 2·log(candidate_count) / row_count by chance.
    """
    gains = score_before - score_after
    min_gain = score_before.sum() * max(_NEGLIGIBLE_CHANGE, 1.5 * math.log(candidate_count + 1) / row_count)
    min_gain = max(min_gain, _NEGLIGIBLE_ERROR)
    return bool(gains.sum() > min_gain and gains.sum() > gains.std() * math.sqrt(len(gains)))


def _prune_terms(
    design: Design, space: SearchSpace, folds: Sequence[FoldStatistics], terms: frozenset[int]
) -> list[Candidate]:
    """Drop terms while the error stays within `_NEGLIGIBLE_CHANGE` of the smallest error on the path."""
    ridge, _ = _tune_penalty(design, _factor_folds(folds, space.get_columns(terms)), Ridge())
    penalized_space = space.restrict_to_terms(terms).with_ridge(max(_MIN_RIDGE_STRENGTH, ridge.strength or 0.0))
    min_error = math.inf

    def should_drop(score_before: Floats, score_after: Floats) -> bool:
        nonlocal min_error
        min_error = min(min_error, float(score_before.sum()))
        return bool(score_after.sum() <= min_error * (1 + _NEGLIGIBLE_CHANGE))

    backward_search = GreedySearch(penalized_space, droppable_terms=sorted(terms), should_drop=should_drop)
    return list(backward_search.iter_path(terms))[1:]


def _factor_folds(folds: Sequence[FoldStatistics], columns: Ints) -> list[FoldCovariances]:
    return [fold.factor_columns(columns) for fold in folds]


def _tune_penalty(design: Design, folds: Sequence[FoldCovariances], penalty: ElasticNet) -> tuple[ElasticNet, Floats]:
    """Return `penalty` at its best strength, and the held-out error at each strength, decreasing to almost zero."""
    grid_size = _LASSO_GRID_SIZE if penalty.l1_ratio else _RIDGE_GRID_SIZE
    strengths = build_penalty_problem(folds[0].train, design, penalty).build_strength_grid(grid_size)
    errors = cross_validate_strengths(folds, design, penalty, strengths)[0]
    return replace(penalty, strength=float(strengths[errors.argmin()])), errors


def _select_penalty(design: Design, folds: Sequence[FoldCovariances]) -> ElasticNet | None:
    """Select no penalty if ridge gains little, the lasso if it is clearly better than ridge, and otherwise ridge."""
    ridge, ridge_errors = _tune_penalty(design, folds, Ridge())
    if ridge_errors[-1] <= ridge_errors.min() * (1 + _NEGLIGIBLE_CHANGE):
        return None
    if len(folds[0].train.means) > _MAX_LASSO_COLUMNS:
        return ridge
    lasso, lasso_errors = _tune_penalty(design, folds, Lasso())
    return lasso if lasso_errors.min() < ridge_errors.min() * (1 - _MIN_LASSO_IMPROVEMENT) else ridge
