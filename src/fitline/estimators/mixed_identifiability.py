"""Errors for random terms whose variances the data cannot determine."""

from itertools import pairwise

import numpy as np

from fitline.arrays import Floats
from fitline.design.random_effects import list_term_slices
from fitline.errors import DataError
from fitline.estimators.mixed_sums import FactorSums, MixedSums
from fitline.formula.terms import RandomTerm

_SINGULARITY_TOLERANCE = 1e-10


def validate_identifiability(sums: MixedSums, row_count: float) -> None:
    """Raise an error that names the first random term that cannot be estimated."""
    for factor in sums.factors:
        _validate_factor(factor, row_count)
    derivatives = [_list_derivatives(factor) for factor in sums.factors]
    boundaries = np.cumsum([0, *(len(terms) for terms, _ in derivatives)])
    blocks = [slice(start, stop) for start, stop in pairwise(boundaries)]
    # The covariance of y is linear in the variance components. They are identified if its derivatives, and the
    # identity matrix of the residual variance, are linearly independent.
    gram = np.zeros((boundaries[-1] + 1, boundaries[-1] + 1))
    gram[-1, -1] = row_count
    products = {(index, index): factor.grams for index, factor in enumerate(sums.factors)}
    products |= {indices: pair.products for indices, pair in sums.pairs.items()}
    for (left, right), values in products.items():
        flat_values = values.reshape(-1, values.shape[2])
        moments = (flat_values @ flat_values.T).reshape(*values.shape[:2], *values.shape[:2])
        block = np.einsum("iac,abcd,jbd->ij", derivatives[left][1], moments, derivatives[right][1])
        gram[blocks[left], blocks[right]] = block
        gram[blocks[right], blocks[left]] = block.T
    for factor, (_, matrices), indices in zip(sums.factors, derivatives, blocks, strict=True):
        gram[-1, indices] = gram[indices, -1] = np.tensordot(matrices, factor.grams.sum(axis=2))
    scales = gram.diagonal().clip(np.finfo(np.float64).tiny) ** -0.5
    eigenvalues, eigenvectors = np.linalg.eigh(gram * scales * scales[:, None])
    if eigenvalues[0] < _SINGULARITY_TOLERANCE:
        terms = [term for factor_terms, _ in derivatives for term in factor_terms]
        involved_terms = dict.fromkeys(
            str(term) for term, loading in zip(terms, eigenvectors[:, 0], strict=False) if abs(loading) > 1e-3
        )
        raise DataError(
            f"The variances of {' and '.join(involved_terms)} are not identifiable: they repeat each other or the "
            "residual variance. Remove a repeated term, or a slope that does not vary within the groups."
        )


def _validate_factor(factor: FactorSums, row_count: float) -> None:
    level_count = factor.keys.height
    name = ":".join(factor.keys.columns)
    total_gram = factor.grams.sum(axis=2)
    explained_squares = np.square(factor.products[:, :-1]).sum(axis=(1, 2))
    is_absorbed = total_gram.diagonal() - explained_squares < 1e3 * _SINGULARITY_TOLERANCE * total_gram.diagonal()
    for columns, block in zip(factor.terms, list_term_slices(factor.terms), strict=True):
        if level_count < 2:
            raise DataError(
                f"`{name}` has one level, so the variance of {columns.term} cannot be estimated. Remove the term."
            )
        if level_count >= row_count:
            raise DataError(
                f"Every level of `{name}` has one row, so {columns.term} cannot be told apart from the residual. "
                "Remove the term, or group by a column whose values repeat."
            )
        if level_count * columns.width >= row_count:
            raise DataError(
                f"{columns.term} is not identifiable: it has {level_count * columns.width:,} random effects for "
                f"{row_count:,.0f} rows. Remove a slope from it."
            )
        if is_absorbed[block].any():
            raise DataError(
                f"{columns.term} is not identifiable, because the fixed terms already fit each level of `{name}`. "
                f"Remove `{name}` from the fixed terms, or remove the random term."
            )


def _list_derivatives(factor: FactorSums) -> tuple[list[RandomTerm], Floats]:
    """Return the term of each free variance or covariance, and the symmetric matrix that has 1 in its position."""
    rows, columns = np.nonzero(factor.pattern)
    matrices = np.zeros((len(rows), *factor.pattern.shape))
    matrices[np.arange(len(rows)), rows, columns] = matrices[np.arange(len(rows)), columns, rows] = 1.0
    term_by_column = [term_columns.term for term_columns in factor.terms for _ in range(term_columns.width)]
    return [term_by_column[row] for row in rows], matrices
