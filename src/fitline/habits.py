"""Names from R, statsmodels, pandas and Stata, each with fitline's form. They appear only in error messages."""

import functools
from collections.abc import Callable
from typing import Literal, ParamSpec, TypeVar

from fitline.errors import FitlineError

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
HabitKind = Literal["function", "attribute", "keyword", "se"]

_EQUIVALENTS: dict[HabitKind, dict[str, str]] = {
    "function": {
        **dict.fromkeys(("factor", "as.factor", "i"), "C(g)"),
        **dict.fromkeys(("relevel", "Treatment"), 'C(g, ref="b")'),
        **dict.fromkeys(("ns", "bs", "cr", "s"), "spline(x, 4)"),
        **{f"np.{name}": f"{name}(x)" for name in ("log", "log1p", "log2", "log10", "sqrt", "exp", "abs")},
        **dict.fromkeys(("np.power", "np.square", "pow"), "x^2"),
        **dict.fromkeys(("scale", "center"), "centered(x)"),
        "ln": "log(x)",
        "is.na": "missing(x)",
        "cbind": "fl.fit_targets(data, 'a + b ~ x')",
    },
    "attribute": {
        **dict.fromkeys(("params", "coef_", "intercept_"), "model.coef"),
        **dict.fromkeys(("bse", "pvalues", "tvalues", "conf_int", "confint"), "model.coefficients()"),
        **dict.fromkeys(("resid", "fittedvalues", "get_influence"), "model.residuals(data)"),
        **dict.fromkeys(("cov_params", "vcov"), "model.covariance()"),
        **{name: f"model.stats.{name}" for name in ("aic", "bic")},
        "rsquared": "model.stats.r2",
        "rsquared_adj": "model.stats.adj_r2",
        "nobs": "model.stats.n",
        "get_prediction": "model.intervals(data)",
        "f_test": "model.wald_test('a = b')",
    },
    "keyword": {
        "cluster": "se=fl.Cluster(column)",
        **dict.fromkeys(("cov_type", "vcov", "vce", "robust"), "se='HC3'"),
        **dict.fromkeys(("sample_weight", "aweight"), "weights="),
        "pweight": "weights= with se=fl.Survey()",
        "fweight": "counts=",
        "alpha": "penalty=fl.Ridge(strength)",
        **dict.fromkeys(("na_values", "null_values"), "gaps="),
        **dict.fromkeys(("sep", "delimiter"), "separator="),
        "sheet_name": "sheet=",
    },
    "se": {
        **dict.fromkeys(("robust", "hetero", "white"), "se='HC3'"),
        "cluster": "se=fl.Cluster(column)",
        "HAC": "se=fl.NeweyWest()",
    },
}


class UnknownKeywordError(FitlineError, TypeError):
    """A keyword argument of another library."""


def suggest_equivalent(kind: HabitKind, name: object) -> str:
    """Return a sentence with fitline's form of another library's name, or "" if `name` is not one."""
    equivalent = _EQUIVALENTS[kind].get(name) if isinstance(name, str) else None
    return f"Use `{equivalent}`." if equivalent else ""


def explain_foreign_keywords(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Decorate a function, none of whose parameters is in the table, to suggest fitline's keywords."""

    @functools.wraps(function)
    def call_function(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        for name in keywords:
            if suggestion := suggest_equivalent("keyword", name):
                raise UnknownKeywordError(f"{function.__name__}() has no parameter `{name}`. {suggestion}")
        return function(*arguments, **keywords)

    return call_function
