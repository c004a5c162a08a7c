"""Calibration by estimator and error structure: test size, interval coverage, and each diagnostic's flag rate."""

import numpy as np

import fitline as fl
from benchmarks.timing import print_row, print_table_header

RUN_COUNT = 100
GROUP_COUNT = 30
ROW_COUNT = 300
CHECK_NAMES = ("linearity", "constant_variance", "independence", "normality", "collinearity", "influence")

# The formula and options of each estimator. The true coefficient of `unrelated` is zero.
ESTIMATORS = {
    "least squares": ("y ~ x + unrelated", {}),
    "Huber": ("y ~ x + unrelated", {"loss": "huber"}),
    "quantile 0.9": ("y ~ x + unrelated", {"loss": fl.Quantile(0.9)}),
    "fixed effects": ("y ~ x + unrelated | group", {}),
    "2SLS": ("y ~ unrelated | x ~ instrument", {}),
}
# The options that the manual recommends for each error structure.
ERROR_STRUCTURES = {
    "normal": {},
    "heavy-tailed": {"spread": "varying"},
    "heteroscedastic": {"se": "HC3"},
    "clustered": {"se": fl.Cluster("group"), "panel": "group"},
    "autocorrelated": {"se": fl.NeweyWest(), "order": "t"},
    "nonlinear mean": {"se": "HC3"},
}


def generate_data(structure, seed):
    """Return training rows and as many new rows, of the same groups."""
    rng = np.random.default_rng(seed)
    row_count = 2 * ROW_COUNT
    group = np.tile(np.repeat(np.arange(GROUP_COUNT), ROW_COUNT // GROUP_COUNT), 2)
    instrument, first_stage_error, unrelated, error = rng.standard_normal((4, row_count))
    x = (instrument + first_stage_error) / np.sqrt(2)
    if structure == "heavy-tailed":
        error = rng.standard_t(3, row_count)
    elif structure == "heteroscedastic":
        error *= np.exp(0.4 * x)
    elif structure == "clustered":
        error += rng.standard_normal(GROUP_COUNT)[group]
        unrelated += rng.standard_normal(GROUP_COUNT)[group]
    elif structure == "autocorrelated":
        error, unrelated = (np.convolve(values, 0.5 ** np.arange(20))[:row_count] for values in (error, unrelated))
    elif structure == "nonlinear mean":
        error += 0.4 * x**2
    columns = {"t": np.arange(row_count), "group": group, "instrument": instrument, "x": x, "unrelated": unrelated}
    columns["y"] = x + error
    return [{name: values[rows] for name, values in columns.items()} for rows in np.split(np.arange(row_count), 2)]


def simulate_run(estimator, structure, seed):
    """Return whether the true null is rejected, the coverage of new rows, and whether each check warns or fails."""
    formula, options = ESTIMATORS[estimator]
    training_rows, new_rows = generate_data(structure, seed)
    model = fl.fit(training_rows, formula, **options, **ERROR_STRUCTURES[structure])
    p_value = model.coefficients().filter(term="unrelated")["p_value"].item()
    intervals = model.intervals(new_rows)
    is_covered = (intervals["pi_low"].to_numpy() <= new_rows["y"]) & (new_rows["y"] <= intervals["pi_high"].to_numpy())
    checks = model.check(training_rows, remedies=False)
    return p_value < 0.05, is_covered.mean(), *(checks[name].verdict in ("warn", "fail") for name in CHECK_NAMES)


def main():
    title = f"Calibration in {RUN_COUNT} runs of {ROW_COUNT} rows"
    print_table_header(title, "Estimator", "Errors", "Size", "Coverage", *CHECK_NAMES)
    for estimator in ESTIMATORS:
        for structure in ERROR_STRUCTURES:
            rates = np.mean([simulate_run(estimator, structure, seed) for seed in range(RUN_COUNT)], axis=0)
            print_row(estimator, structure, *(f"{rate:.1%}" for rate in rates))
