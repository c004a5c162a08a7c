"""Layouts and notations of tables from agencies, instruments and spreadsheets. All values are synthetic."""

import datetime as dt
import re
import zipfile

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xlsxwriter
from numpy.testing import assert_allclose

import fitline as fl

pytestmark = pytest.mark.filterwarnings("ignore::fitline.FitlineWarning")

EXPECTED_ROWS = [(1, 10), (2, 25), (4, 31), (7, 80)]
# Each layout's text, which contains `EXPECTED_ROWS`, and a part of the note that reading it must produce.
LAYOUTS = {
    "unit row": ("x,y\n°C,mg/L\n1,10\n2,25\n4,31\n7,80\n", "Skipped the row of units"),
    "bracketed unit row": ("Gauge\n\nx,y\n[furlong],(slug)\n1,10\n2,25\n4,31\n7,80\n", "Skipped the row of units"),
    "numbered pages": (
        "Report p1\nx,y\n1,10\n2,25\n\nReport p2\nx,y\n4,31\n7,80\n",
        "Skipped 1 repeated header and 1 heading",
    ),
    "molar units": ("x,y\n1 mM,$10\n2 mM,25 USD\n4 mM,US$31\n7 mM,80\n", "`x` is read as numbers, in mM."),
    "unit suffixes": (
        "x,y\n1 year,10kg\n2 years,25kg\n4 years,31kg\n7 years,80kg\n",
        "`y` is read as numbers, in kg.",
    ),
    "repeated pages": (
        "Survey\nx,y\nm,s\n1,10\n2,25\n\nSurvey\nx,y\nm,s\n4,31\n7,80\n",
        "Skipped 2 repeated headers and 1 heading",
    ),
    "status flags": ("x\ty\n1 b\t10\n2\t25*\n4 ep\t31\n7\t80 (p)\n", "In `x`, status flags"),
    "labeled subtotals": (
        "k,x,y\na,1,10\nb,2,25\nTotal north,3,35\nc,4,31\nd,7,80\nTotal south,11,111\n",
        "Skipped 2 subtotals",
    ),
    "unlabeled subtotals": ("k,x,y\na,1,10\nb,2,25\n,3,35\nc,4,31\nd,7,80\n,11,111\n", "Skipped 2 subtotals"),
    "section headings": ("x,y\nSpring,\n1,10\n2,25\nAutumn,\n4,31\n7,80\n", "Skipped 2 headings"),
    "second table with more columns": (
        "x,y\n1,10\n2,25\n4,31\n7,80\n\nyear,a,b\n" + "2001,1,2\n" * 9,
        "Only the first was read",
    ),
    "second table with same header": (
        "x,y\n1,10\n2,25\n4,31\n7,80\n\nYearly\nx,y\n5,5\n6,6\n",
        "Only the first was read",
    ),
}
EXPENSE_ROWS = "food,500,520,510\nfuel,90,95,80\ntax,300,310,320\n"


@pytest.fixture
def write_csv(write_file):
    return lambda text, file_name="table.csv": write_file(text, file_name)


def add_worksheet(workbook, text):
    """Add a worksheet that has the comma- or tab-separated `text`, starting at cell B2."""
    worksheet = workbook.add_worksheet()
    for row_index, line in enumerate(text.splitlines(), start=1):
        worksheet.write_row(row_index, 1, re.split("[,\t]", line))
    return worksheet


def format_column(tokens):
    """Format a tab-separated table with `tokens` in column `v`, and a constant second column."""
    return "v\tk\n" + "".join(f"{token}\t1\n" for token in tokens)


@pytest.fixture(params=["csv", "xlsx"])
def layout_path(request, layout_name, write_csv, tmp_path):
    text, _ = LAYOUTS[layout_name]
    if request.param == "csv":
        return write_csv(text)
    path = tmp_path / "table.xlsx"
    with xlsxwriter.Workbook(path, {"strings_to_numbers": True}) as workbook:
        add_worksheet(workbook, text)
    return path


@pytest.mark.parametrize("layout_name", LAYOUTS)
def test_layout_yields_only_data_rows(layout_path):
    assert fl.read(layout_path).select("x", "y").rows() == EXPECTED_ROWS


@pytest.mark.parametrize("layout_name", LAYOUTS)
def test_layout_is_reported_in_note(layout_path, layout_name):
    _, expected_note = LAYOUTS[layout_name]
    assert expected_note in " ".join(fl.describe(layout_path).notes)


def test_non_data_rows_late_in_large_file_are_skipped(write_csv):
    indices = np.arange(350_000)
    body = "".join(f"item{index % 7},{index % 11}.5,{index % 13}\n" for index in indices.tolist())
    text = f"k,x,y\n{body}Subtotal,9,9\n{body}k,x,y\n{body}\nYearly\nk,x,y\na,1,2\nb,3,4\n"
    model = fl.fit(write_csv(text), "y ~ x")
    expected_slope, expected_intercept = np.polyfit(indices % 11 + 0.5, indices % 13, 1)
    assert model.stats.n == 1_050_000
    assert_allclose(list(model.coef.values()), [expected_intercept, expected_slope], rtol=0, atol=1e-10)


def test_row_labeled_total_is_kept_if_not_sum(write_csv):
    table = fl.read(write_csv("k,x\nBP,4\nShell,5\nTotal,3\nEni,2\n"))
    assert table.rows() == [("BP", 4), ("Shell", 5), ("Total", 3), ("Eni", 2)]


@pytest.mark.parametrize(
    ("tokens", "expected_message"),
    [
        (["5.25", "6.5", "7,250", "4.75", "5.5", "6.25"], "7,250"),
        (["13/01/2020", "14/01/2020", "01/15/2020", "01/16/2020", "17/01/2020"], "01/15/2020"),
        (["1 kg", "2 kg", "3 lb", "4 lb", "5 kg"], "is in lb"),
    ],
)
class TestAmbiguousToken:
    @pytest.fixture
    def path(self, write_csv, tokens):
        return write_csv("x\ty\n" + "".join(f"{token}\t{index}\n" for index, token in enumerate(tokens)))

    def test_fit_error_identifies_token(self, path, expected_message):
        with pytest.raises(fl.DataError, match=expected_message):
            fl.fit(path, "y ~ x")

    def test_description_note_identifies_token(self, path, expected_message):
        assert expected_message in " ".join(fl.describe(path).notes)


@pytest.mark.parametrize("sentinel", [-999, -200, -99.99, 999.9])
class TestSentinelValue:
    @pytest.fixture
    def sentinel_frame(self, sentinel):
        """36 rows, of which 4 have `sentinel` in `x`."""
        values = np.arange(36.0)
        return pl.DataFrame({"x": np.where(values % 9 == 0, sentinel, values), "y": values % 5})

    @pytest.fixture(params=["csv", "parquet", "xlsx"])
    def path(self, request, sentinel_frame, tmp_path):
        path = tmp_path / f"table.{request.param}"
        fl.write(sentinel_frame, path)
        return path

    def test_sentinel_in_frame_warns(self, sentinel_frame):
        with pytest.warns(fl.FitlineWarning, match="code for a missing value"):
            fl.fit(sentinel_frame, "y ~ x")

    def test_sentinel_in_file_is_rejected(self, path, sentinel):
        for function in (fl.fit, fl.cross_validate):
            with pytest.raises(fl.DataError, match=str(sentinel)):
                function(path, "x ~ y")

    def test_declared_sentinel_is_read_as_missing(self, path, sentinel):
        model = fl.fit(fl.scan(path, gaps=[str(sentinel)]), "y ~ x")
        assert model.stats.n == 32

    def test_empty_sentinel_list_keeps_all_rows(self, path):
        model = fl.fit(fl.scan(path, gaps=[]), "y ~ x")
        assert model.stats.n == 36


def test_top_coded_value_is_not_sentinel(write_csv):
    path = write_csv("x,y\n" + "".join(f"{min(age, 99)},{age % 3}\n" for age in range(18, 110)))
    assert fl.fit(path, "y ~ x").stats.n == 92


@pytest.mark.parametrize(("sentinel", "formula"), [(999999999, "y ~ v"), (-999, "y ~ diff(v)"), (-999, "diff(v) ~ y")])
def test_long_or_differenced_sentinel_is_rejected(write_csv, sentinel, formula):
    body = "".join(f"{period},{sentinel if period % 9 == 4 else period % 7},{period % 5}\n" for period in range(40))
    with pytest.raises(fl.DataError, match=f"is {sentinel} in 4 rows"):
        fl.fit(write_csv("t,v,y\n" + body), formula, order="t")


@pytest.fixture
def section_number_path(write_csv):
    """A file whose column `c` has three labels, two of which are equal as numbers."""
    labels = ["1.1", "1.10", "1.2"] * 4
    return write_csv("c,x,y\n" + "".join(f"{label},{index},{index**2 % 7}\n" for index, label in enumerate(labels)))


def test_section_numbers_are_distinct_levels(section_number_path):
    model = fl.fit(section_number_path, "y ~ C(c)")
    level_means = (np.arange(12) ** 2 % 7).reshape(4, 3).mean(axis=0)
    assert list(model.coef) == ["Intercept", "C(c)[1.10]", "C(c)[1.2]"]
    assert_allclose(model.predict(section_number_path), np.tile(level_means, 4))


def test_section_numbers_are_distinct_clusters(section_number_path):
    indices = np.arange(12)
    integer_coded = {"c": indices % 3, "x": indices, "y": indices**2 % 7}
    actual = fl.fit(section_number_path, "y ~ x", se=fl.Cluster("c"))
    expected = fl.fit(integer_coded, "y ~ x", se=fl.Cluster("c"))
    assert "3 clusters" in actual.summary()
    assert_allclose(actual.coefficients()["std_error"], expected.coefficients()["std_error"])


def test_section_numbers_are_distinct_across_files(write_csv):
    paths = [write_csv("c,y\n1.1,3\n1.1,3\n2,0\n", "3.csv"), write_csv("c,y\n1.10,8\n1.10,8\n2,0\n", "8.csv")]
    model = fl.fit(paths, "y ~ C(c)")
    assert_allclose(model.predict(paths), [3, 3, 0, 8, 8, 0], atol=1e-12)


def test_periods_are_parsed_as_start_dates(write_csv):
    table = fl.read(write_csv("a,b,c,d\n2000-Q2,Q3 2001,2002M11,20240131\n"))
    assert table.row(0) == (dt.date(2000, 4, 1), dt.date(2001, 7, 1), dt.date(2002, 11, 1), dt.date(2024, 1, 31))


def test_model_of_compact_dates_accepts_integer_input(write_csv):
    model = fl.fit(write_csv("d,y\n20240130,0\n20240131,1\n20240201,2\n"), "y ~ d")
    assert_allclose(model.predict({"d": [20240203]}), 4)


def test_compact_dates_in_workbook_are_dates(tmp_path):
    path = tmp_path / "table.xlsx"
    compact_dates = pd.date_range("2023-12-20", periods=30).strftime("%Y%m%d").astype(int)
    fl.write(pl.DataFrame({"t": compact_dates.to_list(), "y": range(0, 60, 2)}), path)
    assert fl.describe(path).columns["kind"][0] == "date"
    assert_allclose(fl.fit(path, "y ~ t").coef["t"], 2)


def test_pandas_periods_in_parquet_are_dates(tmp_path):
    path = tmp_path / "table.parquet"
    periods = pd.period_range("2023-12-20", periods=30, freq="D")
    pd.DataFrame({"t": periods, "y": range(0, 60, 2)}).to_parquet(path)
    assert fl.describe(path).columns["kind"][0] == "date"
    assert_allclose(fl.fit(path, "y ~ t").coef["t"], 2)


@pytest.fixture
def formatted_workbook_path(tmp_path):
    """A workbook with percent-formatted cells in `x`, and a #SPILL! error in the last row of `y`."""
    source_path = tmp_path / "source.xlsx"
    with xlsxwriter.Workbook(source_path, {"strings_to_numbers": True}) as workbook:
        worksheet = add_worksheet(workbook, "x,y\n0,1\n0,2")
        worksheet.write_column(2, 1, [0.07, 0.455], workbook.add_format({"num_format": "0.0%"}))
        worksheet.write_formula(3, 2, "=A()", value="#NUM!")
    path = tmp_path / "table.xlsx"
    with zipfile.ZipFile(source_path) as source, zipfile.ZipFile(path, "w") as destination:
        for member_name in source.namelist():
            destination.writestr(member_name, source.read(member_name).replace(b"#NUM!", b"#SPILL!"))
    return path


def test_percent_cells_are_read_as_displayed(formatted_workbook_path):
    assert fl.read(formatted_workbook_path)["x"].to_list() == [7, 45.5]


def test_spill_error_cell_is_missing(formatted_workbook_path):
    assert fl.read(formatted_workbook_path)["y"].to_list() == [1, None]


def test_unused_interval_column_is_ignored(tmp_path):
    query = "select i x, 2 * i y, interval 1 month m from range(5) t(i)"
    path = tmp_path / "table.parquet"
    duckdb.sql(query).write_parquet(str(path))
    for source in (path, duckdb.sql(query)):
        assert_allclose(fl.fit(source, "y ~ x").coef["x"], 2)


def test_unused_fixed_offset_timestamp_column_is_ignored(tmp_path):
    path = tmp_path / "table.parquet"
    timestamps = pd.date_range("2024-01-01", periods=5, tz=dt.timezone(dt.timedelta(hours=5.5)))
    pd.DataFrame({"x": range(5), "y": range(0, 10, 2), "t": timestamps}).to_parquet(path)
    assert_allclose(fl.fit(path, "y ~ x").coef["x"], 2)


@pytest.mark.parametrize(
    ("tokens", "expected_message"),
    [
        (["100 USD", "200 EUR", "300 USD"], "is in €, and others are in \\$"),
        (["£5", "$10", "$20"], "one currency"),
        (["$5.50 CAD", "$6.50 USD", "$7 USD"], "one currency"),
        (["5.25", "5.5", "7,250", "6.1"], "is ambiguous"),
    ],
)
def test_column_with_mixed_notation_is_rejected(write_csv, tokens, expected_message):
    with pytest.raises(fl.DataError, match=expected_message):
        fl.read(write_csv(format_column(tokens)))


def test_prediction_rejects_different_currency(write_csv):
    model = fl.fit(write_csv("v,y\n$1,1\n$2,3\n$4,4\n"), "y ~ v")
    with pytest.raises(fl.DataError, match="was in \\$ in training"):
        model.predict(write_csv("v,k\n¥100,1\n", "new.csv"))


def test_files_with_different_units_are_rejected(write_csv):
    paths = [write_csv(f"v,k\n1 {unit},1\n2 {unit},3\n", f"{unit}.csv") for unit in ("kg", "lb")]
    with pytest.raises(fl.DataError, match="kg and lb, in different files"):
        fl.read(paths)


@pytest.mark.parametrize("tokens", [["10³", "10⁴", "10⁵"], ["2009-10", "2010-11", "2011-12"]])
def test_superscripts_and_year_ranges_remain_text(write_csv, tokens):
    table = fl.read(write_csv(format_column(tokens)))
    assert table["v"].to_list() == tokens


@pytest.mark.parametrize(
    ("tokens", "expected_values"),
    [
        (["0.0", "0.1 M", "2 M"], [0, 0.1, 2]),
        (["1.2 M", "3 M"], [1.2, 3]),
        (["$1.2M", "$300K"], [1.2e6, 3e5]),
        (["$12.50", "$45.00", "$1,200", "$7.25"], [12.5, 45, 1200, 7.25]),
    ],
)
def test_number_format_is_inferred_from_all_tokens(write_csv, tokens, expected_values):
    table = fl.read(write_csv(format_column(tokens)))
    assert table["v"].to_list() == expected_values


def test_years_below_text_header_are_data(write_csv):
    table = fl.read(write_csv("item,a,b,c\nrent,1900,1950,2000\n" + EXPENSE_ROWS))
    assert table.shape == (4, 4)
    assert table.row(0) == ("rent", 1900, 1950, 2000)


def test_years_in_first_row_are_header(write_csv):
    table = fl.read(write_csv("item,2021,2020,2019\n" + EXPENSE_ROWS))
    assert table.columns == ["item", "2021", "2020", "2019"]


def test_years_below_merged_headings_are_header(write_csv):
    table = fl.read(write_csv("area,Men,,Women,\n,2020,2021,2020,2021\na,1,2,3,4\nb,5,6,7,8\nc,2,4,6,9\n"))
    assert table.columns[1:] == ["2020_1", "2021_1", "2020_2", "2021_2"]
    assert table.rows() == [("a", 1, 2, 3, 4), ("b", 5, 6, 7, 8), ("c", 2, 4, 6, 9)]
