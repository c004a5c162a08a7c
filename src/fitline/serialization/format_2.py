"""Migrate the JSON of model file format 2 to format 3. It depends on no other part of the library."""

from typing import Any

from fitline.serialization.schema import Json

_NAMED_STEPS = {
    "day": {"second": 1 / 86_400, "minute": 1 / 1440, "hour": 1 / 24, "day": 1.0, "week": 7.0},
    "month": {"month": 1.0, "quarter": 3.0, "year": 12.0},
    "row": {"row": 1.0},
    "number": {},
}
_METHODS_WITHOUT_LIKELIHOOD = ("huber", "mm", "quantile", "instruments")


def migrate_format_2(content: Json) -> Json:
    """Replace `method` and `se` by `spec` and `result`, and the objects whose key order mattered by lists."""
    method = content["method"]
    final_method = method.get("final", method)
    migrated: Json = content | {
        "spec": _create_spec(content, final_method),
        "result": _create_result(final_method),
        "factors": [
            {"name": name, "levels": list(counts), "row_counts": list(counts.values())}
            for name, counts in content["levels"].items()
        ],
    }
    if method["name"] == "selected":
        search = method["search"]
        migrated["spec"]["search"] = {key: search[key] for key in ("method", "criterion", "folds")}
        migrated["result"] |= {
            "selection": search,
            "held_out_sd": method["held_out_sd"],
            "correlation_factor": method.get("root"),
            "sums": None,
        }
    if content["imputation"]:
        migrated["imputation"] = content["imputation"] | {"level_columns": list(content["imputation"]["levels"])}
    if label := content["covariance"].get("label"):
        label = label.replace("robust to unequal spread", "heteroscedasticity-robust")
        migrated["covariance"] = content["covariance"] | {"label": label}
    return migrated


def _create_spec(content: Json, method: Json) -> Json:
    """Reconstruct the arguments of the call that made the model."""
    se = content["se"]
    spec = {
        "formula": content["formula_given"] or content["formula"],
        **content["weighting"],
        "se": se if len(se) > 1 else se["type"],
        "order": _create_order(content),
        "panel": content["timeline"].get("panel"),
        **_create_estimator_options(method),
    }
    if content["automatic"] != bool(content["imputation"]):
        spec["missing"] = "fill" if content["imputation"] else "drop"
    has_classical_covariance = se["type"] == "classical" and "reason" not in content["covariance"]
    has_likelihood = method["name"] not in _METHODS_WITHOUT_LIKELIHOOD
    was_constant_by_default = has_classical_covariance and has_likelihood and not content["automatic"]
    if bool(content["spread"]) == was_constant_by_default and method["name"] != "by_hand":
        spec["spread"] = "varying" if content["spread"] else "constant"
    return spec


def _create_order(content: Json) -> Any:
    column = content["timeline"].get("order")
    step = content["timeline"].get("step")
    if step is None:
        return column
    names = (name for name, size in _NAMED_STEPS[step["unit"]].items() if abs(step["size"] / size - 1) < 1e-6)
    if step["unit"] == "month" and step["size"] not in _NAMED_STEPS["month"].values():
        return column  # `Order` cannot express this step, so it was learned
    return {"column": column, "step": next(names, step["size"])}


def _create_estimator_options(method: Json) -> Json:
    match method["name"]:
        case "elastic_net":
            penalty = _create_penalty(method)
            return {"penalty": penalty | {"strength": None} if method["path"] else penalty}
        case "gradient_descent":
            return {"solver": method["settings"] | {"type": "gradient_descent"}}
        case "huber":
            return {"loss": {"type": "huber", "threshold": method["threshold"]}}
        case "mm":
            return {"loss": {"type": "mm", "seed": method["seed"]}}
        case "quantile":
            return {"loss": {"type": "quantile", "q": method["q"]}}
        case "bounded":
            return {"bounds": method["bounds"]}
        case "by_hand":
            return {"user_specified": True}
    return {}


def _create_penalty(method: Json) -> Json:
    return {"type": method["kind"], **{key: method[key] for key in ("strength", "l1_ratio", "folds", "standardize")}}


def _create_result(method: Json) -> Json:
    result = {
        "robust_scale": method.get("scale"),
        "converged": method.get("converged"),
        "active_bounds": method.get("at_bound", []),
        "held_out_sd": method.get("held_out_sd"),
        "correlation_factor": method.get("root"),
    }
    if sums := method.get("sums"):
        moments = sums["moments"]
        result["sums"] = moments | {
            "row_count": moments["rows"],
            "log_weight_sum": moments["log_weight"],
            "level_counts": sums["levels"],
        }
    match method["name"]:
        case "elastic_net":
            result["regularization"] = {"penalty": _create_penalty(method), "path": method["path"]}
        case "gradient_descent":
            result["descent"] = {
                **method["plan"],
                **method["trace"],
                "optimality_gap": method["plan"]["gap"],
                "coordinates": method["columns"].replace("standardised", "standardized"),
                "suboptimality": method["excess"],
            }
        case "huber" | "mm":
            result["downweighting"] = {"row_count": method["discounted"], "worst_rows": method["worst_rows"]}
        case "instruments":
            result["instrumentation"] = {"sargan": method["sargan"], "overidentification_df": method["surplus"]}
    return result
