"""Literal types of the parameters that accept one of a fixed set of strings."""

from typing import Literal

MissingRule = Literal["drop", "fill"]
SpreadRule = Literal["constant", "varying"]
LikelihoodChoice = Literal["reml", "ml"]
SearchMethod = Literal["auto", "forward", "backward", "stepwise", "best"]
Criterion = Literal["cv", "aic", "bic"]
SqlDialect = Literal["duckdb", "sqlite", "postgres", "spark"]
Comparison = Literal["pairs", "reference"]
Adjustment = Literal["tukey", "dunnett", "holm", "bonferroni", "none"]
PlotKind = Literal[
    "fit",
    "residuals",
    "qq",
    "scale",
    "order",
    "series",
    "autocorrelation",
    "influence",
    "coefficients",
    "effects",
    "importance",
    "quantiles",
    "curve",
    "means",
    "random_effects",
    "event_study",
    "added_variable",
    "cost",
    "contour",
    "path",
]
