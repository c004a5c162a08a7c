"""Stepwise selection: repeatedly add or drop the term that improves the score most."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import numpy as np

from fitline import progress
from fitline.arrays import Floats
from fitline.errors import format_count
from fitline.linalg.sweep import Sweep
from fitline.model_selection.search_space import SearchSpace

AcceptanceRule = Callable[[Floats, Floats], bool]  # Takes the scores before and after a move.

_RELATIVE_TOLERANCE = 1e-10
# Backward elimination compacts the matrices when fewer than fraction·width − margin columns remain.
_COMPACTION_FRACTION = 0.85
_COMPACTION_MARGIN = 20


@dataclass(frozen=True)
class Candidate:
    """A model on a search path. `changed_term` is the term that the last step added or dropped."""

    terms: frozenset[int]
    changed_term: int | None
    score: Floats


def is_better(score_before: Floats, score_after: Floats) -> bool:
    """Return whether the score decreases by more than rounding error."""
    return bool(score_after.sum() < score_before.sum() - _RELATIVE_TOLERANCE * abs(score_after.sum()))


def is_no_worse(score_before: Floats, score_after: Floats) -> bool:
    """Return whether the score does not increase. A tie favors the smaller model, which drops aliased terms."""
    return not is_better(score_after, score_before)


@dataclass(frozen=True)
class GreedySearch:
    """A stepwise search, with the terms that it may add and drop and the rules that accept each move."""

    space: SearchSpace
    addable_terms: Collection[int] = ()
    droppable_terms: Collection[int] = ()
    should_add: AcceptanceRule = is_better
    should_drop: AcceptanceRule = is_no_worse

    def iter_path(self, initial_terms: frozenset[int]) -> Iterator[Candidate]:
        """Yield each model on the path. An interaction is added after its main effects and dropped before them."""
        space = self.space
        terms = initial_terms
        sweep = space.create_sweep(terms)
        candidate = Candidate(terms, None, space.score_model(sweep))
        visited = {terms}
        while True:
            yield candidate
            progress.report_progress(f"Searching: the current model has {format_count(len(terms), 'term')}")
            moves = self._iter_accepted_moves(space, sweep, candidate)
            changed_term = next((term for term in moves if candidate.terms ^ {term} not in visited), None)
            if changed_term is None:
                return
            terms = terms ^ {changed_term}
            is_added = changed_term in terms
            sweep.sweep_in_place(space.term_columns[changed_term], enter=is_added)
            if not is_added:
                columns = space.get_columns(terms)
                # Columns that were aliased with the dropped term may now be estimable.
                unswept_columns = columns[~sweep.is_swept[:, columns].all(axis=0)]
                if len(unswept_columns):
                    sweep.sweep_in_place(unswept_columns, enter=True)
                compaction_threshold = _COMPACTION_FRACTION * sweep.is_swept.shape[1] - _COMPACTION_MARGIN
                if not self.addable_terms and len(columns) < compaction_threshold:
                    space = space.restrict_to_terms(terms)
                    sweep = sweep.select_columns(np.append(columns, -1))
            candidate = Candidate(terms, changed_term, space.score_model(sweep))
            visited.add(terms)

    def _iter_accepted_moves(self, space: SearchSpace, sweep: Sweep, candidate: Candidate) -> Iterator[int]:
        """Yield the terms whose addition or removal is accepted, in order of increasing score."""
        terms = candidate.terms
        optional_terms = terms.difference(*(space.prerequisites[term] for term in terms))
        additions = [term for term in self.addable_terms if term not in terms and space.prerequisites[term] <= terms]
        removals = [term for term in reversed(list(self.droppable_terms)) if term in optional_terms]
        addition_scores = space.score_moves(sweep, additions, enter=True)
        removal_scores = space.score_moves(sweep, removals, enter=False)
        moves = list((removal_scores | addition_scores).items())
        if not moves:
            return
        total_scores = np.sum([score for _, score in moves], axis=1)
        for index in np.argsort(total_scores, kind="stable"):
            term, score = moves[index]
            is_accepted = self.should_drop if term in terms else self.should_add
            if is_accepted(candidate.score, score):
                yield term
