"""Extended-precision array arithmetic with about 45 significant digits, built on float64 operations and BLAS.

An extended-precision array has shape (component_count, ...). Its value is the exact sum of its float64 components,
which are in order of decreasing magnitude. Matrix products use error-free splitting (Ozaki, Ogita, Oishi and Rump,
2012): each row is split into integer-valued slices with so few bits that BLAS multiplies and sums them exactly.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from fitline.arrays import Floats, Ints

_SLICE_BITS = 21  # A slice entry is at most 2^20, so a sum of 2^13 products of two entries is exact.
_CHUNK_LENGTH = 4096  # Length of the inner dimension in one BLAS call.
_MAX_ACCUMULATED_LENGTH = 64 * _CHUNK_LENGTH  # An int64 limb accumulates this many products without overflow.
_MIN_COMPACTION_ELEMENTS = 3000  # In a smaller array, removing the all-zero rows costs more than it saves.
_MAX_NONZERO_ROW_FRACTION = 0.75  # All-zero rows are removed once the other rows are less than this fraction.
_VELTKAMP_FACTOR = 2.0**27 + 1
_MAX_SLICE_COUNT = 8  # Enough for three components.
DATA_SLICE_COUNT = 5  # Represents a float64, or a product of two, to within 1e-31 of its row's largest magnitude.


def two_sum(a: Floats, b: Floats) -> tuple[Floats, Floats]:
    """Return the float64 sum `a` + `b` and its exact rounding error (Knuth's TwoSum algorithm)."""
    total = a + b
    effective_b = total - a
    return total, (a - (total - effective_b)) + (b - effective_b)


def _split_significand(values: Floats) -> tuple[Floats, Floats]:
    """Split each value into a high and a low part of at most 26 significant bits each (Veltkamp splitting)."""
    scaled = values * _VELTKAMP_FACTOR
    high = scaled - (scaled - values)
    return high, values - high


def multiply_elementwise(a: Floats, b: Floats) -> Floats:
    """Multiply arrays of one or two components elementwise (Dekker's algorithm). The result has two components."""
    with np.errstate(over="ignore", invalid="ignore"):
        a_high, a_low = _split_significand(a[0])
        b_high, b_low = _split_significand(b[0])
        product = a[0] * b[0]
        rounding_error = ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low
        correction = rounding_error + a[0] * b[1:].sum(0) + b[0] * a[1:].sum(0)
        return np.stack(two_sum(product, np.where(np.isfinite(correction), correction, 0.0)))


def sum_terms(terms: Iterable[Floats]) -> Floats:
    """Sum float64 arrays in extended precision. The result has three components."""
    high, *other_terms = terms
    middle = low = np.zeros(high.shape)
    for index, term in enumerate(other_terms):
        high, error = two_sum(high, term)
        if index == 0:
            middle = error
            low = np.zeros(error.shape)
        else:
            middle, error = two_sum(middle, error)
            low = low + error
    components = [high, middle, low]
    if len(other_terms) > 1:
        components = _renormalize(_renormalize(components))
    return np.array(components)


def _renormalize(components: list[Floats]) -> list[Floats]:
    """Return components with the same exact sum, in which the first component is the float64 sum."""
    normalized = list(components)
    for i in reversed(range(len(normalized) - 1)):
        normalized[i], normalized[i + 1] = two_sum(normalized[i], normalized[i + 1])
    return normalized


def compute_row_exponents(values: Floats) -> Ints:
    """Compute, for each row, the smallest exponent e with max(abs(row)) < 2^e. An all-zero row gives 0."""
    exponents: Ints = np.frexp(np.abs(values).max(axis=-1, initial=0.0))[1]
    return exponents


@dataclass(frozen=True)
class _SlicedMatrix:
    """A matrix split into integer-valued slices, from the most significant to the least significant.

    Attributes:
        values: All slices, concatenated along axis 0.
        row_indices: For each slice, the rows of the matrix that it contains. Its omitted rows are zero.
        row_ranges: For each slice, its rows in `values`.
    """

    values: Floats
    row_indices: list[Ints]
    row_ranges: list[slice]


def _split_into_slices(matrix: Floats, row_exponents: Ints, max_slice_count: int) -> _SlicedMatrix:
    """Split an extended-precision matrix, shape (component_count, row_count, length), into at least one slice."""
    remainder = [np.ldexp(component, (_SLICE_BITS - 1 - row_exponents)[:, None]) for component in matrix]
    active_rows = np.arange(matrix.shape[1])
    slices: list[Floats] = []
    row_indices: list[Ints] = []
    row_ranges: list[slice] = []
    start = 0
    for _ in range(max_slice_count):
        integer_part = np.rint(remainder[0])
        slices.append(integer_part)
        row_indices.append(active_rows)
        row_ranges.append(slice(start, start + len(active_rows)))
        start += len(active_rows)

        remainder = _renormalize([remainder[0] - integer_part, *remainder[1:]])
        remainder = [component * 2.0**_SLICE_BITS for component in remainder]
        if len(remainder) > 1 and not remainder[-1].any():
            remainder.pop()
        if remainder[0].size < _MIN_COMPACTION_ELEMENTS:
            if not remainder[0].any():
                break
            continue
        is_nonzero_row = remainder[0].any(axis=1)
        nonzero_row_count = np.count_nonzero(is_nonzero_row)
        if nonzero_row_count == 0:
            break
        if nonzero_row_count < _MAX_NONZERO_ROW_FRACTION * len(active_rows):
            active_rows = active_rows[is_nonzero_row]
            remainder = [component[is_nonzero_row] for component in remainder]
    return _SlicedMatrix(np.concatenate(slices), row_indices, row_ranges)


def multiply_transposed(a: Floats, b: Floats, max_slice_count: int = _MAX_SLICE_COUNT) -> Floats:
    """Compute the matrix product `a`·`b`ᵀ in extended precision.

    Args:
        a: Shape (component_count, m, n).
        b: Shape (component_count, r, n). Its component count may differ from that of `a`.
        max_slice_count: Number of `_SLICE_BITS`-bit slices after which each operand is truncated.

    Returns:
        Shape (3, m, r).
    """
    a_exponents = compute_row_exponents(a[0])
    b_exponents = compute_row_exponents(b[0])
    # A fixed-point accumulator, in which limb i has the weight 2^(-_SLICE_BITS·i).
    limbs = np.zeros((_MAX_SLICE_COUNT + 1, a.shape[1], b.shape[1]), dtype=np.int64)
    used_limb_count = 1
    for start in range(0, a.shape[2], _CHUNK_LENGTH):
        if start == _MAX_ACCUMULATED_LENGTH:
            head_product = multiply_transposed(a[..., :start], b[..., :start], max_slice_count)
            tail_product = multiply_transposed(a[..., start:], b[..., start:], max_slice_count)
            return sum_terms([*head_product, *tail_product])
        chunk = slice(start, start + _CHUNK_LENGTH)
        a_slices = _split_into_slices(a[..., chunk], a_exponents, max_slice_count)
        b_slices = a_slices if b is a else _split_into_slices(b[..., chunk], b_exponents, max_slice_count)
        _accumulate_slice_products(limbs, a_slices, b_slices)
        used_limb_count = max(used_limb_count, len(a_slices.row_indices) + len(b_slices.row_indices) - 1)
    product_exponents = a_exponents[:, None] + b_exponents - 2 * (_SLICE_BITS - 1)
    return np.ldexp(sum_terms(_convert_limbs_to_floats(limbs[:used_limb_count])), product_exponents)


def _accumulate_slice_products(limbs: Ints, left: _SlicedMatrix, right: _SlicedMatrix) -> None:
    """Add (slice i of `left`)·(slice j of `right`)ᵀ to `limbs[i + j]`, for all i + j < len(`limbs`)."""
    limb_count, row_count, column_count = limbs.shape
    right_dense_count = sum(len(indices) == column_count for indices in right.row_indices)
    for i, (row_indices, left_range) in enumerate(zip(left.row_indices, left.row_ranges, strict=True)):
        right_ranges = right.row_ranges[: limb_count - i]
        products = (left.values[left_range] @ right.values[: right_ranges[-1].stop].T).astype(np.int64)
        has_all_rows = len(row_indices) == row_count

        # The leading slices of `right` omit no rows, so their products are added in one operation.
        dense_count = min(right_dense_count, len(right_ranges))
        dense_products = products[:, : dense_count * column_count].reshape(len(row_indices), dense_count, column_count)
        row_selector = slice(None) if has_all_rows else row_indices
        limbs[i : i + dense_count, row_selector] += dense_products.swapaxes(0, 1)

        outer_row_selector = slice(None) if has_all_rows else row_indices[:, None]
        for j in range(dense_count, len(right_ranges)):
            limbs[i + j][outer_row_selector, right.row_indices[j]] += products[:, right_ranges[j]]


def _convert_limbs_to_floats(limbs: Ints) -> list[Floats]:
    """Return float64 arrays whose exact sum is the value of `limbs`. Propagates the carries in place."""
    half_radix = 1 << (_SLICE_BITS - 1)
    for i in reversed(range(1, len(limbs))):
        carry = (limbs[i] + half_radix) >> _SLICE_BITS
        limbs[i] -= carry << _SLICE_BITS
        limbs[i - 1] += carry
    leading_term = limbs[0].astype(np.float64)
    leading_error = (limbs[0] - leading_term.astype(np.int64)).astype(np.float64)
    terms = [leading_term, leading_error]
    # After carry propagation, two adjacent limbs fit in one float64.
    for i in range(1, len(limbs), 2):
        term = limbs[i] * 2.0 ** (-_SLICE_BITS * i)
        if i + 1 < len(limbs):
            term += limbs[i + 1] * 2.0 ** (-_SLICE_BITS * (i + 1))
        terms.append(term)
    return terms


def compute_exact_sums(sum_within_rows: Callable[[Floats], Floats], matrix: Floats) -> Floats:
    """Apply a summation, such as a sum by group, to each row of `matrix` in extended precision.

    Args:
        sum_within_rows: Maps shape (k, length) to (k, sum_count) for any k. It may only add entries of the same row.
        matrix: Shape (component_count, row_count, length).

    Returns:
        Shape (3, row_count, sum_count).
    """
    row_exponents = compute_row_exponents(matrix[0])
    slices = _split_into_slices(matrix, row_exponents, DATA_SLICE_COUNT)
    slice_sums = sum_within_rows(slices.values)
    terms = np.zeros((len(slices.row_indices), matrix.shape[1], slice_sums.shape[1]))
    for i, (row_indices, row_range) in enumerate(zip(slices.row_indices, slices.row_ranges, strict=True)):
        terms[i, row_indices] = slice_sums[row_range] * 2.0 ** (-_SLICE_BITS * i)
    return np.ldexp(sum_terms(terms), (row_exponents - (_SLICE_BITS - 1))[:, None])
