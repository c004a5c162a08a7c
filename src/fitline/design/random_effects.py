"""Random effects: the columns of each random term, and each level's conditional mode.

A term's columns are centered, decorrelated and scaled, which leaves the model unchanged and makes its estimation
independent of their units and offsets. Every array here refers to those standardized columns.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from fitline.arrays import Floats
from fitline.design.design import Design, expand_terms
from fitline.formula.terms import Formula, RandomTerm
from fitline.linalg.solution import LinearMap


@dataclass(frozen=True)
class RandomColumns:
    """One random term's columns.

    Attributes:
        level_counts: The levels of the term's categorical columns, as in `DesignSpec`.
        standardizing_map: From the term's design row, whose first entry is 1, to its standardized columns.
    """

    term: RandomTerm
    level_counts: dict[str, dict[str, int]]
    standardizing_map: LinearMap

    @property
    def width(self) -> int:
        """The number of columns."""
        return int(self.standardizing_map.components.shape[2])

    @property
    def coefficient_matrix(self) -> Floats:
        """The matrix from coefficients of the standardized columns to those of the term's own columns."""
        return self.standardizing_map.uncentered_matrix[0 if self.term.has_intercept else 1 :]


@dataclass(frozen=True)
class RandomFactor:
    """The random effects of one grouping. Its k columns are those of its terms, and the level axis is last.

    Attributes:
        keys: The values of the grouping columns that identify each level.
        covariance: Of one level's effects, shape (k, k).
        mean_variance: The variance that the effects add to an average training row.
        modes: The conditional modes, shape (k, level_count).
        mode_covariances: The conditional covariances given the fixed coefficients, shape (k, k, level_count).
        sensitivities: The decrease of the modes per unit of each orthonormal coordinate, shape (k, p, level_count).
    """

    terms: tuple[RandomColumns, ...]
    keys: pl.DataFrame
    row_counts: Floats
    covariance: Floats
    mean_variance: float
    modes: Floats
    mode_covariances: Floats
    sensitivities: Floats

    @property
    def name(self) -> str:
        """The grouping in formula syntax."""
        return ":".join(self.keys.columns)

    @property
    def coefficient_matrix(self) -> Floats:
        """The block diagonal matrix of the terms' `coefficient_matrix`, shape (k, k)."""
        matrix = np.zeros(self.covariance.shape)
        for columns, block in zip(self.terms, list_term_slices(self.terms), strict=True):
            matrix[block, block] = columns.coefficient_matrix
        return matrix


def list_term_slices(terms: Sequence[RandomColumns]) -> list[slice]:
    """List the range of each term's columns among those of its factor."""
    stops = np.cumsum([columns.width for columns in terms]).tolist()
    return [slice(stop - columns.width, stop) for stop, columns in zip(stops, terms, strict=True)]


def build_term_design(design: Design, term: RandomTerm) -> Design:
    """Build the design whose features are the columns of one random term, on the rows of `design`."""
    formula = Formula(design.formula.target, term.terms, term.has_intercept)
    required_columns = (*design.auxiliary_columns, *design.formula.feature_columns)
    return replace(design, formula=formula, components=expand_terms(term.terms), auxiliary_columns=required_columns)
