"""Number formatting with significant digits."""

import math

import numpy as np

NAN_TEXT = "–"

_DEFAULT_DIGITS = 4
_MAX_DIGITS = 10
_MIN_FIXED_EXPONENT = -6  # decimal exponents outside this range use scientific notation
_MAX_FIXED_EXPONENT = 11
_MIN_GROUPED_EXPONENT = 4  # thousands separators start at 10,000
_MIN_P_VALUE = 1e-4
_MAX_PERCENTAGE_DECIMALS = 10
_MAX_R2_DECIMALS = 12
_MAX_FIXED_R2_MAGNITUDE = 1000
_SECONDS_PER_DAY = 86_400


def format_number(value: float, digits: int = _DEFAULT_DIGITS, *, keep_trailing_zeros: bool = False) -> str:
    """Format `value` with `digits` significant digits, in fixed notation for magnitudes from 1e-6 to below 1e12.

    Fixed notation shows all integer digits. `keep_trailing_zeros` is intended for table columns.
    """
    if math.isnan(value):
        return NAN_TEXT
    if math.isinf(value):
        return f"{value}"
    if value == 0:
        return "0"
    general_text = f"{value:.{digits}g}"
    exponent = _compute_exponent(float(general_text))
    if not _MIN_FIXED_EXPONENT <= exponent <= _MAX_FIXED_EXPONENT:
        return general_text
    separator = "," if exponent >= _MIN_GROUPED_EXPONENT else ""
    decimals = max(0, digits - 1 - exponent)
    text = f"{value:{separator}.{decimals}f}"
    if "." in text and not keep_trailing_zeros:
        return text.rstrip("0").rstrip(".")
    return text


def format_approximate(value: float) -> str:
    """Round to three significant digits, even in the integer part: 24,700."""
    return format_number(float(f"{value:.3g}"), 3)


def choose_significant_digits(value: float, standard_error: float) -> int:
    """Choose the digits of `value`, from 4 to 10, that reach the second significant digit of `standard_error`."""
    if not (value and standard_error and math.isfinite(value) and math.isfinite(standard_error)):
        return _DEFAULT_DIGITS
    digits = _compute_exponent(value) - _compute_exponent(standard_error) + 2
    return min(_MAX_DIGITS, max(_DEFAULT_DIGITS, digits))


def format_p_value(value: float) -> str:
    """Format a p-value with two significant digits, or as "<0.0001"."""
    if value < _MIN_P_VALUE:
        return f"<{_MIN_P_VALUE}"
    return format_number(value, 2, keep_trailing_zeros=True)


def format_percentage(value: float) -> str:
    """Format a fraction as a percentage with one decimal, or with enough decimals that it does not round to 100%."""
    if not math.isfinite(value):
        return NAN_TEXT
    decimals = 1
    if _rounds_up_to_one(value):
        decimals = min(_MAX_PERCENTAGE_DECIMALS, _count_decimals_below_one(value) - 1)
    return f"{value:.{decimals}%}"


def format_r2(value: float) -> str:
    """Format R² with three decimals, or with enough decimals that it does not round to 1."""
    if not abs(value) < _MAX_FIXED_R2_MAGNITUDE:
        return format_number(value)
    decimals = 3
    if _rounds_up_to_one(value):
        decimals = min(_MAX_R2_DECIMALS, _count_decimals_below_one(value) + 1)
    return f"{value:.{decimals}f}"


def format_days(days: float) -> str:
    """Format days since 1970-01-01 as an ISO date, with the time unless it is midnight."""
    timestamp = np.datetime64(round(days * _SECONDS_PER_DAY), "s")
    return str(timestamp).removesuffix("T00:00:00")


def _compute_exponent(value: float) -> int:
    return math.floor(math.log10(abs(value)))


def _rounds_up_to_one(value: float) -> bool:
    """Return whether `value` rounds to 1.000 although it is below 1 by more than floating-point error."""
    return 0.9995 <= value < 1 - 1e-12


def _count_decimals_below_one(value: float) -> int:
    """Count the decimals up to the first significant digit of 1 − `value`."""
    return math.ceil(-math.log10(1 - value))
