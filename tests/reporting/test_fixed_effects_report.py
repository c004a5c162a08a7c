"""The HTML report of a model with fixed effects."""

import pytest
from estimator_data import make_panel

import fitline as fl


@pytest.mark.parametrize(
    ("formula", "expected_factors"),
    [
        ("log(w) ~ x + kind | firm + year", "firm (12 levels) and year (6 levels)"),
        ("y ~ 1 | firm", "firm (12 levels)"),
        ("y ~ x | year | price ~ cost + tax", "year (6 levels)"),
    ],
)
@pytest.mark.filterwarnings("ignore::fitline.FitlineWarning")
def test_report_lists_absorbed_factors_with_level_counts(tmp_path, formula, expected_factors):
    panel = make_panel()
    report_path = tmp_path / "report.html"
    fl.fit(panel, formula, se=fl.Cluster(["firm", "year"])).report(panel, report_path)
    assert f"for {expected_factors} are absorbed" in report_path.read_text(encoding="utf-8")
