"""Term selection, scored by nested cross-validation so that the reported error is free of selection bias."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np

from fitline import progress
from fitline.data.table import Table
from fitline.data.threads import map_in_threads
from fitline.design.accumulation import (
    DesignStatistics,
    LevelStatistics,
    compute_design_statistics,
    validate_target_magnitude,
)
from fitline.design.complete_cases import get_value_columns
from fitline.design.design import Design, expand_terms
from fitline.design.folds import FoldAssignment, FoldModels, assign_folds, validate_fold_count
from fitline.design.shifted_powers import center_ill_conditioned_powers
from fitline.design.timeline import Timeline
from fitline.errors import FitlineError, Unavailable, format_count
from fitline.estimators.base import EstimatorResult, MomentEstimator, RegressionProblem
from fitline.estimators.capabilities import SearchRecord, SearchStep
from fitline.estimators.penalties import ElasticNet
from fitline.estimators.registry import create_estimator
from fitline.fitting.pipeline import (
    FitPlan,
    adapt_request_to_automatic_search,
    finish_fit,
    fit_problem,
    plan_fit,
    plan_fit_from_request,
)
from fitline.formula.operations import is_categorical
from fitline.formula.terms import format_term
from fitline.model_selection import automatic
from fitline.model_selection.best_subset import MAX_TERMS, find_best_subsets
from fitline.model_selection.cross_validation import FoldFit, refit_each_fold, score_folds, solve_fold
from fitline.model_selection.search_space import SearchData, SearchDesignSpec, SearchSpace
from fitline.model_selection.stepwise import Candidate, GreedySearch, is_better
from fitline.options.choices import Criterion, SearchMethod
from fitline.options.rows import Folds
from fitline.prediction.metrics import ErrorSums
from fitline.preprocessing.imputation import learn_imputation
from fitline.preprocessing.knots import learn_knots
from fitline.preprocessing.pipeline import PreparedDesign
from fitline.preprocessing.profile import profile_columns
from fitline.results.fitted_model import FittedModel
from fitline.specification.model_spec import ModelSpec, SearchSpec

MAX_COLUMNS = 2000
SELECTION_BIAS = Unavailable("the terms were selected on these same rows, which biases their tests")
# With fewer columns, threads only contend for the GIL. With more, they use too much memory.
_THREADED_COLUMN_COUNTS = range(100, 700)
_MAX_INNER_FOLDS = 5
_ROWS_PER_EXTRA_INNER_FOLD = 200


@dataclass(frozen=True)
class SearchResult:
    """The models that a search evaluated, the selected model, and its penalty."""

    space: SearchSpace
    candidates: Sequence[Candidate]
    selected: Candidate
    penalty: ElasticNet | None = None


def select_terms_automatically(plan: FitPlan, folds: Folds) -> FittedModel:
    """Fit the model that the automatic search selects, without the outer cross-validation."""
    plan = plan_fit_from_request(plan.problem.table, plan.spec, adapt_request_to_automatic_search(plan.request), folds)
    search = _CompletedSearch.from_plan(plan, "auto", "cv", folds)
    return FittedModel(plan.spec, search.fit_selected_terms(plan, folds), SELECTION_BIAS)


def search_from_spec(table: Table, spec: ModelSpec, search: SearchSpec) -> FittedModel:
    """Run `search` over the terms of the formula in `spec`."""
    folds = Folds.from_option(search.folds, Timeline.from_options(spec.order, spec.panel).time_column)
    plan = plan_fit(table, replace(spec, penalty=None), folds)
    formula = plan.problem.design.formula
    if not formula.has_only_ordinary_terms:
        raise FitlineError(
            "Term selection minimizes prediction error, and does not support fixed effects, random effects or "
            "instruments. "
            "Use fl.compare."
        )
    return run_search(plan.merge_case_variants(), search.method, search.criterion, folds)


def run_search(plan: FitPlan, method: SearchMethod, criterion: Criterion, folds: Folds) -> FittedModel:
    """Select the best terms, and score the selection procedure by repeating it in each outer fold."""
    search = _CompletedSearch.from_plan(plan, method, criterion, folds)
    table = plan.problem.table
    assignment = search.data.assignment
    if assignment.is_forward_chaining and search.data.design_spec.design.has_learned_state:
        # Knots must not be learned from future rows.
        outer_models = refit_each_fold(table, assignment, partial(_search_history, plan, method, criterion, folds))
    else:
        outer_models = FoldModels(assignment, dict(search.iter_outer_fits()))
    fold_errors = score_folds(table, outer_models)
    pooled_errors = reduce(ErrorSums.merge, fold_errors)
    fold_scores = tuple(errors.compute_scores() for errors in fold_errors)
    steps = tuple(_iter_search_steps(search.result, search.design_statistics))
    result = replace(
        search.fit_selected_terms(plan, folds),
        selection=SearchRecord(method, criterion, folds, steps, pooled_errors.compute_scores(), fold_scores),
        held_out_sd=math.sqrt(pooled_errors.residual_sum_of_squares / pooled_errors.row_count),
        estimating_equations=SELECTION_BIAS,
        update_state=None,
        fold_models=outer_models,
    )
    return finish_fit(replace(plan, spec=replace(plan.spec, penalty=result.penalty)), result)


@dataclass(frozen=True)
class _CompletedSearch:
    """A search result, with the statistics of each partition, so that `strategy` can be repeated without a pass."""

    data: SearchData
    design_statistics: DesignStatistics
    strategy: Callable[[SearchData], SearchResult]
    result: SearchResult

    @staticmethod
    def from_plan(plan: FitPlan, method: SearchMethod, criterion: Criterion, folds: Folds) -> "_CompletedSearch":
        """Accumulate the statistics of all candidate terms, and run the search."""
        table = plan.problem.table
        design = plan.prepared.design
        _validate_search_size(design, method)
        progress.report_progress("Accumulating statistics of the candidate terms")
        assignment = assign_folds(table, design, folds)
        if method == "auto":
            strategy = partial(_search_automatically, initial_term_count=len(design.formula.terms))
            design = _add_candidate_terms(table, design, assignment)
        else:
            strategy = partial(_search_subsets, method=method, criterion=criterion)
        common_rows_design = replace(design, auxiliary_columns=_get_common_columns(design))
        partitioned, design_statistics = compute_design_statistics(table, common_rows_design, assignment.row_partition)
        _validate_column_count(len(design_statistics.design_spec.column_keys))
        if folds.k != Folds().k:
            validate_fold_count(folds.k, design_statistics.statistics.row_count, "row")
        validate_target_magnitude(design_statistics.statistics, "A search")
        merged = design_statistics.level_statistics
        design_spec = SearchDesignSpec.from_observed_levels(design_statistics.design_spec.design, merged)
        data = SearchData(design_spec, partitioned.partitions, merged, assignment)
        progress.report_progress(f"Searching among {format_count(len(design.formula.terms), 'term')}")
        return _CompletedSearch(data, design_statistics, strategy, strategy(data))

    def fit_selected_terms(self, plan: FitPlan, folds: Folds) -> EstimatorResult:
        """Fit the selected terms to all rows of `plan`."""
        table = plan.problem.table
        penalty = None if self.result.penalty is None else replace(self.result.penalty, folds=folds)
        design = self.data.design_spec.design.select_terms(self.result.selected.terms)
        design = _relearn_imputation(table, plan.prepared, design)
        problem = RegressionProblem(table, center_ill_conditioned_powers(design, table))
        return fit_problem(replace(plan.spec, penalty=penalty), problem).result

    def iter_outer_fits(self) -> Iterator[tuple[int, FoldFit]]:
        """Yield each test partition with the model that the search selects without it."""
        partitions = self.data.partitions
        assignment = self.data.assignment
        fold_count = len(partitions) - 1 if assignment.is_forward_chaining else len(partitions)
        map_folds = map_in_threads if len(self.data.design_spec.column_keys) in _THREADED_COLUMN_COUNTS else map
        for fold_number, outer_fit in enumerate(
            map_folds(self._fit_outer_fold, assignment.iter_training_statistics(partitions)), 1
        ):
            progress.report_progress(f"Repeated the search in outer fold {fold_number} of {fold_count}")
            yield outer_fit

    def _fit_outer_fold(self, fold: tuple[int, LevelStatistics]) -> tuple[int, FoldFit]:
        test_partition, training = fold
        design = self.data.design_spec.design
        assignment = self.data.assignment
        inner_partitions = {
            index: statistics
            for index, statistics in self.data.partitions.items()
            if (index < test_partition if assignment.is_forward_chaining else index != test_partition)
        }
        design_spec = SearchDesignSpec.from_observed_levels(design, training)
        result = self.strategy(SearchData(design_spec, inner_partitions, training, assignment))
        estimator = create_estimator(penalty=result.penalty, solver=None, loss="squared", bounds=None)
        assert isinstance(estimator, MomentEstimator)  # The search has already tuned the penalty strength.
        return test_partition, solve_fold(estimator, _select_term_statistics(design, training, result.selected.terms))


def _search_history(
    plan: FitPlan, method: SearchMethod, criterion: Criterion, folds: Folds, history: Table
) -> EstimatorResult:
    """Repeat the preprocessing and the search on the training rows of one time-ordered fold."""
    history_plan = plan.replan_for_table(history)
    inner_folds = replace(folds, k=min(2 + history.count() // _ROWS_PER_EXTRA_INNER_FOLD, _MAX_INNER_FOLDS))
    search = _CompletedSearch.from_plan(history_plan, method, criterion, inner_folds)
    return search.fit_selected_terms(history_plan, inner_folds)


def _validate_search_size(design: Design, method: str) -> None:
    term_count = len(design.formula.terms)
    if method == "best" and term_count > MAX_TERMS:
        raise FitlineError(
            f"Best-subset selection supports at most {MAX_TERMS} terms; got {term_count:,}. "
            "Set `method` to 'stepwise', or use a lasso."
        )
    _validate_column_count(len(design.components))


def _validate_column_count(column_count: int) -> None:
    if column_count > MAX_COLUMNS:
        raise FitlineError(
            f"Term selection supports at most {MAX_COLUMNS:,} columns; got {column_count:,}. "
            "Fit with penalty=fl.Lasso() instead."
        )


def _get_common_columns(design: Design) -> tuple[str, ...]:
    """Return the columns that must be present for every candidate model to be fitted on the same rows."""
    if design.imputation:
        return design.auxiliary_columns
    return tuple(dict.fromkeys((*design.auxiliary_columns, *get_value_columns(design))))


def _relearn_imputation(table: Table, prepared: PreparedDesign, design: Design) -> Design:
    """Learn an imputation that reads only the columns that remain in `design`."""
    if not (design.imputation and prepared.profile):
        return design
    design = replace(design, imputation=None).select_terms(range(len(design.formula.terms)))
    return replace(design, imputation=learn_imputation(table, design, prepared.profile))


def _select_term_statistics(
    design: Design, level_statistics: LevelStatistics, terms: frozenset[int]
) -> DesignStatistics:
    """Select the statistics of `terms`, with the component indices of a design that has only those terms."""
    component_indices = [index for index, component in enumerate(design.components) if component.term_index in terms]
    new_indices = {old_index: new_index for new_index, old_index in enumerate(component_indices)}
    statistics = level_statistics.statistics
    statistics = statistics.select_columns([key for key in statistics.keys if key[0] < 0 or key[0] in new_indices])
    keys = tuple((new_indices.get(index, index), labels) for index, labels in statistics.keys)
    selected = LevelStatistics(replace(statistics, keys=keys), level_statistics.level_counts)
    return DesignStatistics.from_level_statistics(design.select_terms(terms), selected)


def _search_subsets(search_data: SearchData, method: str, criterion: str) -> SearchResult:
    """Run best-subset, forward, backward or stepwise selection."""
    result = _run_subset_search(search_data, method, criterion)
    space = result.space
    if result.selected.terms or search_data.design_spec.design.formula.has_intercept:
        return result
    # Without an intercept, a model needs a term.
    single_terms = (frozenset([index]) for index in range(len(space.term_columns)))
    candidates = [Candidate(terms, min(terms), space.score_model(space.create_sweep(terms))) for terms in single_terms]
    selected = min(candidates, key=lambda candidate: float(candidate.score.sum()))
    return SearchResult(space, [*result.candidates, selected], selected)


def _run_subset_search(search_data: SearchData, method: str, criterion: str) -> SearchResult:
    space = search_data.build_space(criterion, search_data.compute_folds() if criterion == "cv" else ())
    if method == "best":
        return _search_best_subset(search_data, space, criterion)
    all_terms = range(len(space.term_columns))
    search = GreedySearch(
        space,
        addable_terms=() if method == "backward" else all_terms,
        droppable_terms=() if method == "forward" else all_terms,
    )
    path = list(search.iter_path(frozenset(all_terms if method == "backward" else ())))
    return SearchResult(space, path, path[-1])


def _search_best_subset(search_data: SearchData, space: SearchSpace, criterion: str) -> SearchResult:
    """Find the subset of each size with the best training fit, and select among them by their score in `space`."""
    is_cross_validated = space.test_grams is not None
    ranking_space = replace(search_data.build_space(criterion), column_penalty=0.0) if is_cross_validated else space
    subsets = dict.fromkeys([frozenset[int](), *find_best_subsets(ranking_space)])
    candidates = [Candidate(terms, None, space.score_model(space.create_sweep(terms))) for terms in subsets]
    all_terms = range(len(space.term_columns))
    *_, stepwise_best = GreedySearch(space, all_terms, all_terms).iter_path(frozenset())
    # In a nearly exact fit, aliased columns make the branch-and-bound limits inaccurate.
    if not is_cross_validated and all(is_better(candidate.score, stepwise_best.score) for candidate in candidates):
        candidates.append(replace(stepwise_best, changed_term=None))
    return SearchResult(space, candidates, min(candidates, key=lambda candidate: float(candidate.score.sum())))


def _add_candidate_terms(table: Table, design: Design, assignment: FoldAssignment) -> Design:
    """Add every term that the search of any fold may try. Each search uses only its own rows' interactions."""
    term_count = len(design.formula.terms)
    partitioned, design_statistics = compute_design_statistics(table, design, assignment.row_partition)
    interacting_terms = set(automatic.select_interacting_terms(design_statistics, term_count))
    for _, training in assignment.iter_training_statistics(partitioned.partitions):
        interacting_terms.update(
            automatic.select_interacting_terms(DesignStatistics.from_level_statistics(design, training), term_count)
        )
    level_counts = {
        node: len(design_statistics.design_spec.get_level_counts(node))
        for node in design.variables
        if is_categorical(node)
    }
    profile = profile_columns(table, design, {name: design.schemas[name] for name in design.numeric_inputs})
    terms = (*design.formula.terms, *automatic.build_candidate_terms(design, profile, interacting_terms, level_counts))
    extended_design = replace(design, formula=replace(design.formula, terms=terms), components=expand_terms(terms))
    return learn_knots(extended_design, table)


def _search_automatically(search_data: SearchData, initial_term_count: int) -> SearchResult:
    folds = search_data.reduce_fold_count().compute_folds()
    design = search_data.design_spec.design
    space = search_data.build_space("cv", folds)
    if not folds:
        initial = Candidate(frozenset(range(initial_term_count)), None, np.full(1, np.nan))
        return SearchResult(space, [initial], initial)
    design_statistics = DesignStatistics.from_level_statistics(design, search_data.merged)
    interacting_terms = automatic.select_interacting_terms(design_statistics, initial_term_count)
    path, penalty = automatic.search_terms(design, space, folds, initial_term_count, interacting_terms)
    return SearchResult(space, path, path[-1], penalty)


def _iter_search_steps(result: SearchResult, design_statistics: DesignStatistics) -> Iterator[SearchStep]:
    """Yield each candidate's change, terms and criterion value, for reporting."""
    space = result.space
    statistics = design_statistics.statistics
    formula = design_statistics.design_spec.design.formula
    variance = space.target_variance or math.nan
    log_variance = math.log(2 * math.pi * variance * statistics.total_weight / statistics.row_count)
    common_parameter_count = 2 if formula.has_intercept else 1  # The intercept and the error variance.
    likelihood_constant = (
        statistics.row_count * (log_variance + 1)
        - statistics.log_weight_sum
        + space.column_penalty * common_parameter_count
    )
    for candidate in result.candidates:
        term_names = [format_term(formula.terms[term], as_source=True) for term in sorted(candidate.terms)]
        change = ""
        if candidate.changed_term is not None:
            sign = "+" if candidate.changed_term in candidate.terms else "-"
            change = f"{sign} {format_term(formula.terms[candidate.changed_term])}"
        criterion_value = space.convert_to_criterion(candidate.score, likelihood_constant)
        yield SearchStep(change, " + ".join(term_names) or "1", criterion_value, candidate is result.selected)
