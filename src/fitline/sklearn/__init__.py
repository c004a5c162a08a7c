"""Replacements for scikit-learn's linear regressors, with its parameters, defaults and objectives."""

from fitline.sklearn.linear_regression import LinearRegression
from fitline.sklearn.path_cv import ElasticNetCV, LassoCV
from fitline.sklearn.penalized import ElasticNet, Lasso, Ridge
from fitline.sklearn.ridge_cv import RidgeCV
from fitline.sklearn.robust import QuantileRegressor, RobustRegressor

__all__ = [
    "ElasticNet",
    "ElasticNetCV",
    "Lasso",
    "LassoCV",
    "LinearRegression",
    "QuantileRegressor",
    "Ridge",
    "RidgeCV",
    "RobustRegressor",
]
