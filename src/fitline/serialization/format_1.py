"""Migrate the JSON of model file format 1 to format 2. It depends on no other part of the library.

Format 1 was a dump of the records of fitline 0.1, each tagged with its `type`.
"""

from typing import Any

import numpy as np

from fitline.serialization.schema import Json

_MISSING_COVARIANCE_REASONS = {
    "penalised": "a penalty biases the estimates on purpose",
    "selected": "the terms were selected on these same rows, which biases their tests",
    "unconverged": "gradient descent did not converge",
    "by hand": "the coefficients were specified by the user",
}
_RENAMED_KEYS = {
    "Totals": {"spreads": "sds"},
    "Fills": {"spreads": "sds"},
    "Tally": {"lost": "dropped_by"},
    "Geometry": {"ties": "aliases", "slack": "alias_tolerance"},
    "Search": {"holding": "folds", "pooled": "scores", "folds": "fold_scores"},
}
_ARRAY_TYPES = {"f": float, "i": int, "b": bool}
_MIN_SANDWICH_CLUSTER_COUNT = 30


def migrate_format_1(content: Json) -> Json:
    """Rewrite the content of a format 1 file as that of format 2."""
    fit = _remove_tags(content["fit"])
    design = fit["encoding"]["design"]
    solution = fit["solution"]
    basis = solution["geometry"]
    if basis:  # an aliased column had a coefficient of zero
        basis["alias_effects"] = np.zeros_like(basis["alias_tolerance"])
    column_count = len(solution["coef"])
    empty_sample = {
        "rows": 0,
        "weight": 0,
        "log_weight": 0,
        "means": np.zeros(column_count),
        "sds": np.full(column_count, np.nan),
    }
    return {
        **design,
        **design["formula"],
        "formula": content["formula"],
        "inputs": {name: _create_input(column) for name, column in design["fields"].items()},
        "spellings": {},
        "timeline": {},
        **{key: [] for key in ("offsets", "absorbed", "endogenous", "instruments", "instrument_tests")},
        "effects": None,
        "imputation": design["fills"],
        "levels": fit["encoding"]["levels"],
        "columns": None,
        "line": {
            "constant": solution["level"],
            "origin": solution["line"]["origin"],
            "weights": solution["line"]["words"][..., 0],
        },
        "estimates": solution["coef"],
        "estimated": solution["kept"],
        "residual_norm": solution["residual_norm"],
        "df_model": solution["used"],
        "basis": basis,
        "sample": (fit["totals"] or empty_sample) | {"tally": fit["tally"]},
        "method": _create_method(fit),
        "se": _create_se(fit["method"]["se"]),
        "covariance": _create_covariance(fit),
        "spread": None,
        "typical_miss": None,
        "notes": fit["notes"],
        "formula_given": fit["asked"],
    }


def _remove_tags(value: Any) -> Any:
    if isinstance(value, list):
        return [_remove_tags(item) for item in value]
    if not isinstance(value, dict):
        return value
    match value["type"]:
        case "array":
            return np.array(_remove_tags(value["items"]), dtype=_ARRAY_TYPES[value["kind"]]).reshape(value["shape"])
        case "dict":
            return dict(_remove_tags(value["items"]))
        case "float":
            return float(value["text"])
    new_keys = _RENAMED_KEYS.get(value["type"], {})
    return {new_keys.get(key, key): _remove_tags(item) for key, item in value.items()}


def _create_input(column: Json) -> Json:
    """fitline 0.1 used UTC's calendar for dates, and a workbook's stored fractions for percentages."""
    return column | ({"time_zone": "UTC"} if column["kind"] == "date" else {"percent": "stored"})


def _create_method(fit: Json) -> Json:
    method = {"name": "least_squares" if fit["totals"] else "by_hand", "sums": fit["sums"]}
    if penalty := fit["method"]["penalty"]:
        kind = {"Ridge": "ridge", "Lasso": "lasso"}.get(penalty["type"], "elastic_net")
        method = {
            "name": "elastic_net",
            "kind": kind,
            "l1_ratio": float(kind == "lasso"),
            "held_out_sd": fit["error"],
            "path": fit["tuning"],
            **penalty,
            "folds": _create_folds(penalty["folds"]),
        }
    if descent := fit["descent"]:
        method = {
            "name": "gradient_descent",
            "settings": fit["method"]["solver"],
            "plan": descent["pace"],
            "trace": descent,
            **descent,
        }
    if fit["search"]:
        search = fit["search"] | {"folds": _create_folds(fit["search"]["folds"])}
        method = {"name": "selected", "search": search, "final": method, "held_out_sd": fit["error"]}
    return method


def _create_folds(folds: int | Json) -> int | Json:
    return folds if isinstance(folds, int) else {key: value for key, value in folds.items() if key != "type"}


def _create_se(se: str | Json) -> Json:
    if isinstance(se, str):
        return {"type": se}
    return se | {"type": {"Cluster": "cluster", "NeweyWest": "newey_west"}[se["type"]]}


def _create_covariance(fit: Json) -> Json:
    saved = fit["covariance"]
    if saved is None:
        return {"reason": _MISSING_COVARIANCE_REASONS[fit["withheld"]]}
    se = _create_se(fit["method"]["se"])
    count = saved["detail"]  # of clusters or lags
    notes = []
    if se["type"] == "cluster":
        label = f"clustered by {se['column']} ({count:,} clusters)"
        if count < _MIN_SANDWICH_CLUSTER_COUNT:
            notes.append(
                {"text": f"With only {count} clusters, clustered errors tend to be too small.", "caution": True}
            )
    elif se["type"] == "newey_west":
        label = f"Newey-West, with {count:,} {'lag' if count == 1 else 'lags'}"
    else:
        label = "" if se["type"] == "classical" else f"heteroscedasticity-robust ({se['type']})"
    if saved["blind"] is not None:
        notes.append({"text": "Some terms fit a single row or cluster, so their standard errors are undefined."})
    return {
        "scale": saved["scale"],
        "df": saved["df"],
        "unscaled": saved["shape"],
        "unknown_directions": saved["blind"],
        "label": label,
        "notes": notes,
    }
