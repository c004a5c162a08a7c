"""Sparse, wide and multi-target fits, and the scikit-learn classes. Every library minimizes the same objective."""

from functools import partial

import celer
import numpy as np
import scipy.sparse
import skglm
from sklearn import linear_model
from sklearn.model_selection import KFold

import fitline as fl
import fitline.sklearn
from benchmarks import data
from benchmarks.r_timing import RPeer, measure_time_in_r
from benchmarks.timing import compare_speed, measure_time, print_comparison, print_table_header

SPARSE_SHAPE = (100_000, 50_000)
NONZEROS_PER_ROW = 40
OBJECTIVE_TOLERANCE = 1e-9
ESTIMATOR_PARAMETERS = {
    "LinearRegression": {},
    "Ridge": {},
    "RidgeCV": {},
    "Lasso": {"alpha": 0.1},
    "ElasticNet": {"alpha": 0.1},
    "LassoCV": {},
    "ElasticNetCV": {},
}


def generate_sparse_data():
    """Generate counts whose column frequencies are skewed, as those of words are."""
    rng = np.random.default_rng(0)
    row_count, column_count = SPARSE_SHAPE
    rows = np.repeat(np.arange(row_count, dtype=np.int32), NONZEROS_PER_ROW)
    columns = (column_count * rng.random(len(rows)) ** 3).astype(np.int32)
    X = scipy.sparse.csc_array((rng.random(len(rows)), (rows, columns)), shape=SPARSE_SHAPE)
    return X, 3 + X[:, :200] @ rng.normal(size=200) + 0.5 * rng.normal(size=row_count)


def compute_objective(X, y, coefficients, strength, l1_ratio):
    slopes = np.asarray(coefficients[1:])
    penalty = l1_ratio * np.abs(slopes).sum() + (1 - l1_ratio) * (slopes @ slopes) / 2
    return np.mean(np.square(y - coefficients[0] - X @ slopes)) / 2 + strength * penalty


def fit_estimator(estimator, X, y):
    estimator.fit(X, y)
    return np.r_[estimator.intercept_, estimator.coef_]


def time_glmnet(X, y, call):
    """Time a call of R's glmnet on `X` and `y`, without standardization."""
    if scipy.sparse.issparse(X):
        triplets = X.tocoo()
        columns = {"i": triplets.row + 1, "j": triplets.col + 1, "x": triplets.data}
        matrix = f"sparseMatrix(d$i, d$j, x = d$x, dims = c{X.shape})"
    else:
        columns = {"x": X.ravel(order="F")}
        matrix = f"matrix(d$x, {len(y)})"
    columns["y"] = np.resize(y, len(columns["x"]))
    setup = f"library(glmnet); X <- {matrix}; y <- d$y[1:{len(y)}]"
    return measure_time_in_r(columns, RPeer(setup, f"as.numeric(coef({call}))"))


def compare_at_strength(workload, X, y, penalty, estimators, glmnet_call, *, target_speedup):
    """Time fits at one strength. A peer that reaches a lower objective than fitline is flagged."""
    model, seconds = measure_time(lambda: fl.fit(X, y, penalty=penalty))
    runs = {name: measure_time(partial(fit_estimator, estimator, X, y)) for name, estimator in estimators.items()}
    if glmnet_call:
        runs["glmnet"] = time_glmnet(X, y, glmnet_call)
    objective = compute_objective(X, y, list(model.coef.values()), penalty.strength, penalty.l1_ratio)
    peer_seconds = {}
    for name, run in runs.items():
        peer_objective = compute_objective(X, y, run.result, penalty.strength, penalty.l1_ratio)
        is_better = peer_objective < objective * (1 - OBJECTIVE_TOLERANCE)
        peer_seconds[f"{name} (lower objective)" if is_better else name] = run.seconds
    print_comparison(workload, seconds, peer_seconds, target_speedup=target_speedup)


def compare_tuned_lasso(workload, X, y, fold_count, estimators):
    penalty = fl.Lasso(folds=fold_count, standardize=False)
    seconds = measure_time(lambda: fl.fit(X, y, penalty=penalty)).seconds
    call = f"cv.glmnet(X, y, nfolds = {fold_count}, standardize = FALSE)"
    peer_seconds = {"glmnet": time_glmnet(X, y, call).seconds}
    # The Python peers search down to 1% of the largest strength, as glmnet does with more columns than rows.
    for name, tune in estimators.items():
        peer_seconds[name] = measure_time(partial(tune, X, y, fold_count)).seconds
    print_comparison(workload, seconds, peer_seconds, target_speedup=2)


def tune_with_scikit_learn(X, y, fold_count):
    return linear_model.LassoCV(cv=fold_count, eps=0.01, n_jobs=-1).fit(X, y)


def tune_with_celer(X, y, fold_count):
    """Compute the path in each fold, since celer's `LassoCV` does not run with current scikit-learn."""
    folds = (rows for rows, _ in KFold(fold_count).split(X))
    return [celer.celer_path(X[rows], y[rows] - y[rows].mean(), "lasso", eps=0.01, tol=1e-4) for rows in folds]


def benchmark_sparse_fits():
    X, y = generate_sparse_data()
    label = f"{X.shape[0]:,} × {X.shape[1]:,} with {X.nnz / 1e6:.0f}M nonzeros"
    ridge = fl.Ridge(1e-4, standardize=False)
    estimators = {"scikit-learn": linear_model.Ridge(ridge.strength * len(y))}
    compare_at_strength(f"Sparse ridge, {label}", X, y, ridge, estimators, None, target_speedup=3)
    lasso = fl.Lasso(2e-4, standardize=False)
    modules = {"scikit-learn": linear_model, "skglm": skglm, "celer": celer}
    estimators = {name: module.Lasso(lasso.strength) for name, module in modules.items()}
    call = f"glmnet(X, y, lambda = {lasso.strength}, standardize = FALSE)"
    compare_at_strength("Sparse lasso, the same", X, y, lasso, estimators, call, target_speedup=2)
    # scikit-learn and celer are over ten times slower than glmnet at one strength, and take many minutes to tune.
    compare_tuned_lasso("Sparse lasso tuned in 5 folds, the same", X, y, 5, {})


def benchmark_wide_lasso():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((500, 20_000))
    y = X[:, :20] @ rng.normal(size=20) + rng.normal(size=500)
    compare_tuned_lasso(
        "Dense lasso tuned in 10 folds, 500 × 20,000",
        X,
        y,
        10,
        {"scikit-learn": tune_with_scikit_learn, "celer": tune_with_celer},
    )


def benchmark_many_targets():
    X, _ = data.generate_arrays(20_000, 50)
    rng = np.random.default_rng(1)
    Y = X @ rng.normal(size=(50, 1000)) + 10 * rng.normal(size=(len(X), 1000))
    compare_speed(
        "1,000 targets on 20,000 × 50",
        lambda: list(fl.fit_targets(X, Y)["y1000"].coef.values())[1:],
        {"scikit-learn": lambda: linear_model.LinearRegression().fit(X, Y).coef_[-1]},
        target_speedup=3,
    )


def benchmark_estimator(name, parameters, shape, target_speedup):
    X, y = data.generate_arrays(*shape)
    compare_speed(
        f"`{name}`, {shape[0]:,} × {shape[1]}",
        lambda: fit_estimator(getattr(fitline.sklearn, name)(**parameters), X, y),
        {"scikit-learn": lambda: fit_estimator(getattr(linear_model, name)(**parameters), X, y)},
        target_speedup=target_speedup,
        tolerance=0.05,
    )


def main():
    print_table_header("Sparse, wide and multi-target fits")
    benchmark_sparse_fits()
    benchmark_wide_lasso()
    benchmark_many_targets()
    for name, parameters in ESTIMATOR_PARAMETERS.items():
        benchmark_estimator(name, parameters, (200, 10), 1.5)
        benchmark_estimator(name, parameters, (500_000, 50), 3)
    for shape, target_speedup in (
        ((200, 10), 1.5),
        ((5000, 50), 3),
    ):  # scikit-learn's solver is superlinear in the rows
        benchmark_estimator("QuantileRegressor", {"alpha": 0.01}, shape, target_speedup)
