"""Robust standard errors, diagnostic checks and predictions."""

import numpy as np
import polars_ds as pds
import pyfixest
import statsmodels.api as sm
from sklearn.linear_model import LinearRegression
from statsmodels.stats.diagnostic import het_breuschpagan, linear_reset
from statsmodels.stats.outliers_influence import variance_inflation_factor
from statsmodels.stats.stattools import durbin_watson, jarque_bera

import fitline as fl
from benchmarks import data
from benchmarks.timing import compare_speed, print_table_header


def compute_standard_errors(frame, formula, method):
    return fl.fit(frame, formula, se=method).coefficients()["std_error"]


def benchmark_robust_standard_errors(frame):
    feature_names = data.get_feature_names(frame)
    report = pds.lin_reg_report(*feature_names, target="y", add_bias=True, std_err="hc3").alias("report")
    compare_speed(
        "Fit with HC3 standard errors",
        lambda: compute_standard_errors(frame, "y ~ .", "HC3"),
        {"polars-ds": lambda: np.roll(frame.select(report).unnest("report")["hc3_se"].to_numpy(), 1)},
        target_speedup=2,
    )
    benchmark_clusters(frame, 1000)


def benchmark_clusters(frame, cluster_count):
    clustered_frame = frame.to_pandas().assign(firm=np.random.default_rng(0).integers(0, cluster_count, frame.height))
    formula = data.build_formula(frame.width - 1)
    compare_speed(
        f"{cluster_count:,} clusters, {frame.height:,} × {frame.width - 1}",
        lambda: compute_standard_errors(clustered_frame, formula, fl.Cluster("firm")),
        {"pyfixest": lambda: pyfixest.feols(formula, clustered_frame, vcov={"CRV1": "firm"}).se()},
        target_speedup=10,
    )


def compute_statsmodels_diagnostics(result):
    """Compute the statistics of fitline's six checks, in the same order."""
    design_matrix = result.model.exog
    return [
        linear_reset(result, power=3, use_f=True).fvalue,
        het_breuschpagan(result.resid, design_matrix)[0],
        durbin_watson(result.resid),
        jarque_bera(result.resid)[0],
        max(variance_inflation_factor(design_matrix, index) for index in range(1, design_matrix.shape[1])),
        result.get_influence().cooks_distance[0].max(),
    ]


def benchmark_post_estimation(X, y):
    design_matrix = sm.add_constant(X)
    model = fl.fit(X, y)
    statsmodels_result = sm.OLS(y, design_matrix).fit()
    estimator = LinearRegression().fit(X, y)
    compare_speed(
        "All six checks",
        lambda: [check.statistic for check in model.check(X, y).values()],
        {"statsmodels": lambda: compute_statsmodels_diagnostics(statsmodels_result)},
        target_speedup=10,
    )
    compare_speed(
        "`intervals`",
        lambda: model.intervals(X)["pi_high"],
        {"statsmodels": lambda: statsmodels_result.get_prediction(design_matrix).summary_frame()["obs_ci_upper"]},
        target_speedup=3,
    )
    peers = {"scikit-learn": lambda: estimator.predict(X)}
    compare_speed("`predict`", lambda: model.predict(X), peers, target_speedup=1.5)


def main():
    print_table_header("Inference, 1,000,000 × 10")
    benchmark_robust_standard_errors(data.generate_frame(1_000_000, 10))
    benchmark_post_estimation(*data.generate_arrays(1_000_000, 10))
