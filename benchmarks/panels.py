"""Fixed effects, instrumental variables and the wild bootstrap, on the design of pyfixest's public benchmark.

Each person has 10 years of rows, and there is one firm for every 23 people. Firms are assigned to rows either at
random, which gives a well-connected person-firm graph, or cyclically, which gives a weakly connected one.
"""

import os

import numpy as np
import polars as pl
import pyfixest as pf
import within

import fitline as fl
from benchmarks.r_timing import RPeer, compare_speed_with_r
from benchmarks.timing import compare_speed, print_table_header

FIXEST_SETUP = f"library(fixest); setFixest_nthreads({os.cpu_count()})"
ID_COLUMNS = ("person", "year", "firm")
YEAR_COUNT = 10
PEOPLE_PER_FIRM = 23
MAX_ROWS_FOR_SLOW_PEERS = 1_000_000


def generate_panel(row_count, feature_count, *, is_well_connected, is_shuffled=False):
    rng = np.random.default_rng(row_count)
    firm_count = round(row_count / (YEAR_COUNT * PEOPLE_PER_FIRM))
    person, year = np.divmod(np.arange(row_count), YEAR_COUNT)
    firm = rng.integers(0, firm_count, row_count) if is_well_connected else np.arange(row_count) % firm_count
    features = {f"x{index}": rng.standard_normal(row_count) for index in range(feature_count)}
    fixed_effects = sum(rng.standard_normal(codes.max() + 1)[codes] for codes in (person, year, firm))
    y = sum(features.values()) + fixed_effects + rng.standard_normal(row_count)
    frame = pl.DataFrame({"y": y, **features, "person": person, "year": year, "firm": firm})
    return frame.sample(fraction=1, shuffle=True, seed=0) if is_shuffled else frame


def fit_with_within(frame, feature_names):
    """Demean the columns with within-py, and solve the normal equations for the slopes."""
    ids = frame.select(*ID_COLUMNS)
    if ids.dtypes[0] == pl.String:
        ids = pl.DataFrame([column.cast(pl.Categorical(pl.Categories.random())).to_physical() for column in ids])
    codes = np.asfortranarray(ids.to_numpy().astype(np.uint32))
    demeaned = within.solve_batch(codes, frame.select(*feature_names, "y").to_numpy()).demeaned
    gram = demeaned.T @ demeaned
    return np.linalg.solve(gram[:-1, :-1], gram[:-1, -1])


def benchmark_fixed_effects(row_count, feature_count, *, is_well_connected, has_text_ids):
    """Compare fits with three-way fixed effects. With text IDs, the rows are also shuffled."""
    numeric_frame = generate_panel(
        row_count, feature_count, is_well_connected=is_well_connected, is_shuffled=has_text_ids
    )
    feature_names = [f"x{index}" for index in range(feature_count)]
    formula = f"y ~ {' + '.join(feature_names)} | person + year + firm"
    workload = f"{row_count:,} × {feature_count}, {'well connected' if is_well_connected else 'weakly connected'}"
    if has_text_ids:
        workload += ", shuffled text IDs"
        frame = numeric_frame.with_columns(("id" + pl.col(name).cast(pl.String)).alias(name) for name in ID_COLUMNS)
        r_id_conversion = "paste0('id', d[[name]])"
    else:
        frame = numeric_frame
        r_id_conversion = "as.integer(d[[name]])"

    is_small = row_count <= MAX_ROWS_FOR_SLOW_PEERS
    r_peers = {}
    if is_well_connected or is_small:
        r_setup = f"{FIXEST_SETUP}; for (name in c('person', 'year', 'firm')) d[[name]] <- {r_id_conversion}"
        r_peers["fixest"] = RPeer(r_setup, f"coeftable(feols({formula}, d, vcov = 'iid'))[, 1]")
    python_peers = {"within-py": lambda: fit_with_within(frame, feature_names)}
    if is_well_connected and is_small:  # For reference only.
        pandas_frame = frame.to_pandas()
        python_peers["pyfixest"] = lambda: pf.feols(formula, pandas_frame, vcov="iid").coef().to_numpy()
    compare_speed_with_r(
        workload,
        lambda: fl.fit(frame, formula).coefficients()["estimate"],
        numeric_frame.to_dict(),
        r_peers,
        python_peers,
        target_speedup=2,
    )


def benchmark_instruments():
    frame = generate_panel(1_000_000, 2, is_well_connected=True).with_columns(z=pl.col("x1") + pl.col("x1").shuffle(1))
    formula = "y ~ x0 | person + year + firm | x1 ~ z"
    compare_speed_with_r(
        "Instruments, 1,000,000 rows",
        lambda: fl.fit(frame, formula).coefficients()["estimate"],
        frame.to_dict(),
        r_peers={"fixest": RPeer(FIXEST_SETUP, f"coeftable(feols({formula}, d, vcov = 'iid'))[2:1, 1]")},
        python_peers={},
        target_speedup=2,
    )


def benchmark_wild_bootstrap():
    frame = generate_panel(11_500, 3, is_well_connected=True).to_pandas()
    formula = "y ~ x0 + x1 + x2"
    bootstrap = fl.WildBootstrap("firm")

    def run_pyfixest():
        model = pf.feols(formula, frame)
        return [model.wildboottest(9999, "firm", name) for name in ("Intercept", "x0", "x1", "x2")]

    compare_speed(
        "Wild bootstrap, 50 clusters, 4 coefficients",
        lambda: fl.fit(frame, formula, se=bootstrap),
        {"pyfixest": run_pyfixest},
        target_speedup=5,
        tolerance=None,
    )


def main():
    print_table_header("Fixed effects, instruments and the wild bootstrap")
    for row_count in map(int, os.environ.get("PANEL_ROWS", "1000000,10000000").split(",")):
        for is_well_connected in (True, False):
            for feature_count in (1, 10):
                for has_text_ids in (False, True):
                    benchmark_fixed_effects(
                        row_count, feature_count, is_well_connected=is_well_connected, has_text_ids=has_text_ids
                    )
    benchmark_instruments()
    benchmark_wild_bootstrap()
