"""Target expressions, event studies, surveys, conditional means, instrument tests and forecasts in levels."""

import duckdb
import numpy as np
import polars as pl
import pytest
import statsmodels.formula.api as smf
from oracles import assert_close, get_estimates
from scipy import stats

import fitline as fl

pytestmark = pytest.mark.filterwarnings("ignore:Dropped:fitline.FitlineWarning")
ROW_COUNT = 240


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    firm, time = np.divmod(np.arange(ROW_COUNT), 8)
    x, z1, z2, shock = rng.normal(size=(4, ROW_COUNT))
    treated = firm % 2
    price = 0.12 * z1 + 0.12 * z2 + shock
    y = 20 + x + price + 0.5 * shock + treated * (time >= 4) + rng.normal(size=ROW_COUNT)
    columns = {"firm": firm, "time": time - 4, "treated": treated, "x": x, "z1": z1, "z2": z2, "price": price, "y": y}
    zone = np.array(["a", "b", "c"])[firm % 3]
    return pl.DataFrame(columns | {"zone": zone, "w": rng.uniform(1, 5, ROW_COUNT), "row": np.arange(ROW_COUNT)})


@pytest.mark.parametrize(
    ("target", "values", "invert"),
    [
        ("log2(2 * y - 1)", (2 * pl.col("y") - 1).log(2), lambda value: (2**value + 1) / 2),
        ("I(sqrt(y) / 10 + 1)", pl.col("y").sqrt() / 10 + 1, lambda value: (10 * (value - 1)) ** 2),
        ("log(y / w)", (pl.col("y") / pl.col("w")).log(), np.exp),
        ('I(zone == "a")', (pl.col("zone") == "a").cast(float), np.asarray),
    ],
)
def test_target_expression_equals_precomputed_column(data, tmp_path, target, values, invert):
    precomputed = data.with_columns(value=values)
    expected = fl.fit(precomputed, "value ~ x")
    fl.fit(data, f"{target} ~ x").save(tmp_path / "model.json")
    model = fl.load(tmp_path / "model.json")
    assert_close(get_estimates(fl.fit(data, model.formula)), get_estimates(expected))
    assert_close(model.predict(data["x",]), invert(expected.predict(data)))
    assert_close(duckdb.sql(model.to_sql("data")).pl()["prediction"], model.predict(data))
    assert_close(model.residuals(data)["residual"], expected.residuals(precomputed)["residual"], atol=1e-12)
    assert model.evaluate(data).n == fl.cross_validate(data, model.formula).n == ROW_COUNT
    model.report(data, tmp_path / "report.html")


def test_wildcard_omits_the_columns_of_a_computed_target(data):
    assert list(fl.fit(data["y", "w", "x"], "I(y / w) ~ .").coef) == ["Intercept", "x"]


@pytest.mark.parametrize("terms", ["C(time, ref=-1):treated | firm + time", "C(time, ref=-1) * C(treated) | firm"])
def test_pre_trend_test_matches_nested_f_test(data, terms):
    full = "y ~ C(firm) + C(time) + " + " + ".join(f"I((time == {time}) * treated)" for time in range(4))
    pre_terms = "".join(f" + I((time == {time}) * treated)" for time in (-4, -3, -2))
    f, p_value, df = (
        smf.ols(full + pre_terms, data.to_pandas()).fit().compare_f_test(smf.ols(full, data.to_pandas()).fit())
    )
    test = fl.fit(data, f"y ~ {terms}").test_pre_trends()
    assert_close([test.f, test.p_value, test.df], [f, p_value, df], 1e-7)


def test_lead_stays_within_its_entity(data):
    shifted = data.with_columns(later=pl.col("x").shift(-2).over("firm"))
    model = fl.fit(data.reverse(), "y ~ lead(x, 2)", order="time", panel="firm")
    assert_close(get_estimates(model), get_estimates(fl.fit(shifted, "y ~ later")))


@pytest.mark.parametrize("cluster", [None, "firm"])
def test_survey_errors_match_the_linearization_formula(data, cluster, tmp_path):
    for index, part in enumerate(data.iter_slices(70)):
        part.write_parquet(tmp_path / f"{index}.parquet")
    model = fl.fit(tmp_path, "y ~ x", weights="w", se=fl.Survey("zone", cluster))
    X = np.c_[np.ones(ROW_COUNT), data["x"]]
    weighted = X * data["w"].to_numpy()[:, None]
    influence = weighted @ np.linalg.inv(weighted.T @ X)[1] * (data["y"].to_numpy() - model.predict(data))
    units = data.with_columns(influence=influence).group_by("zone", cluster or "row").agg(pl.sum("influence"))
    variance = units.group_by("zone").agg(pl.col("influence").var() * pl.len())["influence"].sum()
    assert_close(model.coefficients()["std_error"][1], np.sqrt(variance))
    assert model.intervals(data).equals(model.intervals(data.drop("w")))


def test_stratum_with_one_unit_is_named(data):
    with pytest.raises(fl.DataError, match="stratum `a` of `zone`"):
        fl.fit(data, "y ~ x", se=fl.Survey("zone", "zone"))


def test_cell_contrasts_equal_those_of_a_combined_factor(data):
    cells = data.with_columns(cell=pl.format("{}:{}", "treated", "zone"))
    actual = fl.fit(data, "y ~ zone * C(treated) + x").contrasts(data, "zone:treated", at={"x": 1})
    expected = fl.fit(cells, "y ~ cell + x").contrasts(cells, "cell")
    assert_close(actual["p_value"], expected["p_value"], 1e-6)


def test_dunnett_matches_scipy(data):
    groups = [rows["y"].to_numpy() for rows in data[:100].partition_by("zone")]
    expected = stats.dunnett(*groups[1:], control=groups[0], rng=0)
    actual = fl.fit(data[:100], "y ~ zone").contrasts(data, "zone", against="reference", adjust="dunnett")
    assert_close(actual["p_value"], expected.pvalue, atol=1e-3)
    assert_close(actual["ci_high"], expected.confidence_interval().high, atol=1e-2)


@pytest.mark.parametrize("se", ["classical", "HC1"])
def test_anderson_rubin_limits_have_the_critical_p_value(data, se):
    model = fl.fit(data, "y ~ x | price ~ z1 + z2", se=se)
    limits = model.instruments.filter(pl.col("test").str.starts_with("anderson_rubin"))["statistic"]
    assert len(limits) == 2
    for limit in limits:
        regression = fl.fit(data.with_columns(pl.col("y") - limit * pl.col("price")), "y ~ x + z1 + z2", se=se)
        assert_close(regression.wald_test("z1", "z2").p_value, 0.05, 1e-6)
    first_stage = fl.fit(data, "price ~ x + z1 + z2", se=se).coefficients()[2:]
    assert_close(model.first_stage["estimate", "std_error"], first_stage["estimate", "std_error"])


def test_hansen_j_is_the_minimum_of_the_efficient_gmm_objective(data):
    model = fl.fit(data, "y ~ x | price ~ z1 + z2", se="HC0")
    X, Z = (np.c_[np.ones(ROW_COUNT), data[names]] for names in (["x", "price"], ["x", "z1", "z2"]))
    y = data["y"].to_numpy()
    scores = Z * (y - model.predict(data))[:, None]
    whitened = np.linalg.solve(np.linalg.cholesky(scores.T @ scores), Z.T)
    assert_close(model.instruments.filter(test="hansen_j")["statistic"], np.linalg.lstsq(whitened @ X, whitened @ y)[1])


def test_random_walk_forecast_in_levels():
    walk = {"t": np.arange(2000), "y": np.random.default_rng(1).normal(size=2000).cumsum()}
    forecast = fl.fit(walk, "diff(y) ~ 1", order="t").forecast(walk, 9)
    assert_close(forecast["level"], walk["y"][-1] + forecast["prediction"].cum_sum())
    assert_close(forecast["level_high"] - forecast["level"], 1.96 * np.sqrt(np.arange(1, 10)), 0.06)


def test_second_difference_is_forecast_in_levels():
    parabola = {"t": np.arange(60), "y": np.arange(60.0) ** 2 + np.random.default_rng(0).normal(0, 1e-3, 60)}
    forecast = fl.fit(parabola, "diff(diff(y)) ~ 1", order="t").forecast(parabola, 3)
    assert_close(forecast["level"], [60**2, 61**2, 62**2], 1e-5)


def test_rescaled_difference_is_predicted_as_written(data):
    model = fl.fit(data, "I(100 * diff(log(y))) ~ 1", order="row")
    assert_close(model.forecast(data, 1)["prediction"], model.coef["Intercept"])


def test_model_with_lead_has_a_report(data, tmp_path):
    fl.fit(data, "y ~ lead(x)", order="row").report(data, tmp_path / "report.html")
    assert "lead(x)" in (tmp_path / "report.html").read_text()


def test_text_periods_are_rejected(data):
    weeks = data.with_columns(week=pl.format("w{}", pl.col("time") + 10))
    with pytest.raises(fl.FitlineError, match="order of its periods"):
        fl.fit(weeks, 'y ~ C(week, ref="w9"):treated | firm + week').test_pre_trends()


def test_table_options_reach_a_workbook(data, tmp_path):
    table = fl.table([fl.fit(data, "y ~ x + C(zone)")], keep=["zone", "x"], drop=["C(zone)[c]"], stars=[0.1, 0.05])
    table.write(tmp_path / "table.xlsx")
    cells = pl.read_excel(tmp_path / "table.xlsx", has_header=False).to_series().to_list()
    assert cells[1:5] == ["C(zone)[b]", "", "x", ""]
    assert cells[-1].endswith("* p < 0.1, ** p < 0.05.")


def test_other_libraries_names_suggest_the_equivalent(data):
    with pytest.raises(AttributeError, match=r"Use `model\.coef`"):
        _ = fl.fit(data, "y ~ x").params
    with pytest.raises(TypeError, match=r"Use `se=fl\.Cluster"):
        fl.fit(data, "y ~ x", cluster="firm")
    with pytest.raises(fl.FitlineError, match="Use `se='HC3'`"):
        fl.fit(data, "y ~ x", se="robust")
    with pytest.raises(TypeError, match="Use `gaps=`"):
        fl.read("data.csv", na_values=["?"])
