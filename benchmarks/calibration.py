"""False positive rate and power of the diagnostic checks, on synthetic data with at most one violated assumption."""

import numpy as np

import fitline as fl
from benchmarks.timing import print_row, print_table_header

FORMULA = "y ~ a + b + c"
VIOLATIONS = ("linearity", "constant_variance", "independence", "normality", "collinearity", "influence")
ROW_COUNTS = (30, 100, 300, 3000)
RUN_COUNT = 1000


def generate_data(row_count, seed, violation=None):
    """Generate columns for `FORMULA`. `violation` is the name of the check that should flag them, or None."""
    rng = np.random.default_rng([seed, row_count])
    a, b, c, noise = rng.standard_normal((4, row_count))
    if violation == "linearity":
        noise += 0.4 * a**2
    elif violation == "constant_variance":
        noise *= np.exp(0.4 * a)
    elif violation == "independence":
        noise = np.convolve(noise, 0.5 ** np.arange(20))[:row_count]
    elif violation == "normality":
        noise = rng.exponential(size=row_count)
    elif violation == "collinearity":
        c = a + 0.15 * c
    elif violation == "influence":
        a[0] = 6
        noise[0] = -10
    return {"a": a, "b": b, "c": c, "t": np.arange(row_count), "y": 1 + 2 * a + b - c + noise}


def find_flagged_checks(data):
    """Return the names of the checks that warn or fail."""
    checks = fl.fit(data, FORMULA).check(data)
    return {name for name, check in checks.items() if check.verdict in ("warn", "fail")}


def estimate_flag_rate(row_count, violation):
    """Return the fraction of runs that flag `violation` or, if it is None, that flag any check."""
    flagged_by_run = [find_flagged_checks(generate_data(row_count, seed, violation)) for seed in range(RUN_COUNT)]
    if violation is None:
        return np.mean([bool(flagged) for flagged in flagged_by_run])
    return np.mean([violation in flagged for flagged in flagged_by_run])


def main():
    column_names = (f"{row_count:,} rows" for row_count in ROW_COUNTS)
    print_table_header(f"Rate of warnings and failures in {RUN_COUNT:,} runs", "Violation", *column_names)
    for violation in (None, *VIOLATIONS):
        rates = [f"{estimate_flag_rate(row_count, violation):.1%}" for row_count in ROW_COUNTS]
        print_row(violation or "none (any check)", *rates)
