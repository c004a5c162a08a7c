"""Tests of the formula language."""

from contextlib import suppress

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fitline as fl

FUNCTION_NAMES = ("log", "I", "C", "poly", "spline", "exp", "month", "held", "missing", "curve")
TOKENS = ["a", "b", "g", "d", "`a`", "1", "0", "2", ".5", "1e999", *"+-*/:^().,~`", "**", 'ref="u"', " "]
TOKENS += [f"{name}(" for name in FUNCTION_NAMES]
SMALL_FRAME = pl.DataFrame(
    {"a": np.arange(12.0) % 7, "b": np.arange(12.0) ** 0.5, "g": list("uvw") * 4, "y": np.arange(12.0) % 5}
).with_columns(d=(pl.col("a") * 40).cast(pl.Int32).cast(pl.Date))


def build_compound_expressions(operands):
    function_names = st.sampled_from(["log", "sqrt", "exp", "abs", "held", "centered", "I", "-"])
    calls = st.builds("{}({})".format, function_names, operands)
    binary_operations = st.builds("({} {} {})".format, operands, st.sampled_from("+-*/^"), operands)
    return calls | binary_operations


def build_compound_terms(operands):
    return st.builds("({} {} {})".format, operands, st.sampled_from("+-*:"), operands)


NUMERIC_EXPRESSIONS = st.recursive(
    st.sampled_from(["a", "b", "month(d)", "2"]), build_compound_expressions, max_leaves=4
)
CALL_TEMPLATES = st.sampled_from(["I({})", "C({})", "poly({}, 2)", "spline({}, 2)"])
FACTORS = st.sampled_from(["g", "a", "d", "1", "."]) | st.builds(str.format, CALL_TEMPLATES, NUMERIC_EXPRESSIONS)
WELL_FORMED_RIGHT_SIDES = st.recursive(FACTORS, build_compound_terms, max_leaves=4)
RANDOM_TOKEN_SEQUENCES = st.lists(st.sampled_from(TOKENS), max_size=10).map("".join)


@pytest.mark.parametrize(
    ("right_side", "expected_names"),
    [
        ("a * zone", "Intercept a zone[north] zone[west] a:zone[north] a:zone[west]"),
        ("a:b + b - 1", "b a:b"),
        ("0 + zone", "zone[east] zone[north] zone[west]"),
        ('C(zone, ref="west")', "Intercept C(zone)[east] C(zone)[north]"),
        ("poly(a, 2) + b**2 + log(A)", "Intercept a a^2 b^2 log(A)"),
        ("(a + b):lift", "Intercept a:lift b:lift"),
        (". - sold - firm - zone - w", "Intercept a b rooms lift"),
    ],
)
def test_coefficient_name_sequence_matches_r(frame, right_side, expected_names):
    model = fl.fit(frame, f"y ~ {right_side}")
    assert " ".join(model.coef).lower() == expected_names.lower()


@pytest.mark.parametrize(
    ("formula", "expected_message"),
    [
        ("y ~ a + zne", "Did you mean `zone`.*\n.*\n {12}\\^\\^\\^"),
        ("y ~ (a + b)^2", r"I\(\(a \+ b\)\^2\)"),
        ("y ~ __import__('os')", "No function"),
        ("y ~ " + "(" * 60 + "a" + ")" * 60, "nested"),
        ("y ~ poly(a, 20):poly(b, 20):poly(w, 20):poly(firm, 20)", "limit is 10,000"),
    ],
)
def test_invalid_formula_error_identifies_cause(frame, formula, expected_message):
    with pytest.raises(fl.FormulaError, match=expected_message):
        fl.fit(frame, formula)


@given(RANDOM_TOKEN_SEQUENCES | WELL_FORMED_RIGHT_SIDES)
@pytest.mark.filterwarnings("ignore::fitline.FitlineWarning")
def test_accepted_formula_round_trips(right_side):
    """Rejected input must raise `FitlineError`; any other exception fails the test."""
    model = None
    with suppress(fl.FitlineError):
        model = fl.fit(SMALL_FRAME, f"y ~ {right_side}")
    if model is not None:
        assert "Linear regression" in model.summary()
        assert fl.fit(SMALL_FRAME, model.formula).formula == model.formula
