"""The number of correct digits in the least accurate coefficient, relative to exact rational arithmetic.

If the environment variable STRD names a directory with the NIST linear regression datasets as CSV files (norris.csv
and so on), they are included. R is included if `Rscript` is on the PATH.
"""

import csv
import math
import os
import shutil
import tempfile
import warnings
from fractions import Fraction
from pathlib import Path

import numpy as np
import polars as pl
import statsmodels.api as sm
from sklearn.linear_model import LinearRegression

from benchmarks import data
from benchmarks.fits import fit_with_estimator, fit_with_fitline, fit_with_polars_ds
from benchmarks.timing import print_row, print_table_header, run_command

NIST_DEGREES = {"norris": 1, "pontius": 2, "longley": 1, "filip": 10} | {f"wampler{index}": 5 for index in range(1, 6)}
R_SCRIPT = 'cat(sprintf("%.17g", coef(lm(y ~ ., read.csv(commandArgs(TRUE))))))'
MIN_RELATIVE_ERROR = 1e-15


def solve_exactly(rows):
    """Solve the normal equations by Gauss-Jordan elimination, and return the intercept and the slopes.

    Args:
        rows: Rows of `Fraction` values, with the target last.
    """
    rows = [[1, *row] for row in rows]
    parameter_count = len(rows[0]) - 1
    equations = [
        [Fraction(sum(row[i] * row[j] for row in rows)) for j in range(parameter_count + 1)]
        for i in range(parameter_count)
    ]
    for pivot_index in range(parameter_count):
        pivot = equations[pivot_index][pivot_index]
        pivot_row = [value / pivot for value in equations[pivot_index]]
        equations = [
            [
                value - equation[pivot_index] * pivot_value
                for value, pivot_value in zip(equation, pivot_row, strict=True)
            ]
            for equation in equations
        ]
        equations[pivot_index] = pivot_row
    return [equation[-1] for equation in equations]


def format_correct_digits(estimates, exact_values):
    if not np.isfinite(estimates).all():
        return "0.0"
    max_relative_error = max(
        abs(Fraction(float(estimate)) / exact - 1) for estimate, exact in zip(estimates, exact_values, strict=True)
    )
    digits = -math.log10(max(max_relative_error, MIN_RELATIVE_ERROR))
    return f"{max(0.0, digits):.1f}"


def fit_with_r(frame):
    with tempfile.NamedTemporaryFile(suffix=".csv") as file:
        frame.write_csv(file.name)
        output = run_command("Rscript", "-e", R_SCRIPT, file.name)
    return [float(token.replace("NA", "nan")) for token in output.split()]


def convert_to_float_frame(columns):
    return pl.DataFrame({name: list(map(float, values)) for name, values in columns.items()})


def compare_accuracy(dataset_name, columns, degree):
    """Print one row. `columns` maps names to `Fraction` values. If `degree` > 1, the features are the powers of x."""
    if degree > 1:
        formula = f"y ~ poly(x, {degree})"
        features = {f"x{power}": [x**power for x in columns["x"]] for power in range(1, degree + 1)}
    else:
        formula = "y ~ ."
        features = {name: values for name, values in columns.items() if name != "y"}
    expanded_columns = features | {"y": columns["y"]}
    exact_values = solve_exactly(zip(*expanded_columns.values(), strict=True))
    expanded_frame = convert_to_float_frame(expanded_columns)
    X = expanded_frame.drop("y").to_numpy()
    y = expanded_frame["y"].to_numpy()
    print_row(
        dataset_name,
        format_correct_digits(fit_with_fitline(convert_to_float_frame(columns), formula), exact_values),
        format_correct_digits(fit_with_r(expanded_frame), exact_values) if shutil.which("Rscript") else "–",
        format_correct_digits(sm.OLS(y, sm.add_constant(X, has_constant="add")).fit().params, exact_values),
        format_correct_digits(fit_with_estimator(LinearRegression(), X, y), exact_values),
        format_correct_digits(fit_with_polars_ds(expanded_frame), exact_values),
    )


def compare_on_synthetic_data():
    def compare_frame(dataset_name, frame, degree=1):
        compare_accuracy(dataset_name, {column.name: list(map(Fraction, column)) for column in frame}, degree)

    frame = data.generate_frame(5000, 3)
    x1 = pl.col("x1")
    x2 = pl.col("x2")
    compare_frame("Well-conditioned", frame)
    compare_frame("Offset of 1e9", frame.with_columns(x1 + 1e9))
    compare_frame("Column scales 1e16 apart", frame.with_columns(x1 * 1e8, x2 * 1e-8))
    compare_frame("Two columns equal to 9 digits", frame.with_columns(x2=x1 + 1e-8 * x2))
    compare_frame("Years, degree 5", frame.select("y", x=(1990 + 3 * x1).round()), degree=5)


def compare_on_nist_data(directory):
    for dataset_name, degree in NIST_DEGREES.items():
        header, *rows = csv.reader(Path(directory, f"{dataset_name}.csv").read_text().splitlines())
        columns = {name: [Fraction(row[index]) for row in rows] for index, name in enumerate(header)}
        compare_accuracy(f"NIST {dataset_name.capitalize()}", columns, degree)


def main():
    warnings.simplefilter("ignore")  # Importing statsmodels re-enables its warnings.
    print_table_header("Correct digits", "Data", "fitline", "R's lm", "statsmodels", "scikit-learn", "polars-ds")
    compare_on_synthetic_data()
    if "STRD" in os.environ:
        compare_on_nist_data(os.environ["STRD"])
