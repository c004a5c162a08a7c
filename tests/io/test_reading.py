"""Every encoding and dialect of a file gives the same table, or an error that identifies the cause."""

import datetime as dt
import gzip
import zipfile
from contextlib import suppress

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xlsxwriter
from hypothesis import given
from hypothesis import strategies as st
from oracles import assert_close, get_estimates

import fitline as fl
from fitline.io.delimited import DelimitedTable

EXPECTED_COLUMNS = ["town", "price", "sold"]
EXPECTED_ROWS = [
    ("Århus", 1250.5, dt.date(2021, 3, 14)),
    ("NA", None, dt.date(2021, 1, 2)),
    ("Évry", -3.25, dt.date(2020, 12, 31)),
]
CANONICAL_CSV = "town,price,sold\nÅrhus,1250.5,2021-03-14\nNA,,2021-01-02\nÉvry,-3.25,2020-12-31\n"
CONTENT_BY_FORMAT = {
    "canonical": CANONICAL_CSV.encode(),
    "CP1252 with CRLF": CANONICAL_CSV.replace("\n", "\r\n").encode("cp1252"),
    "CR line endings": CANONICAL_CSV.replace("\n", "\r").encode(),
    "UTF-16 with tabs": CANONICAL_CSV.replace(",", "\t").encode("utf-16"),
    "byte order mark": CANONICAL_CSV.encode("utf-8-sig"),
    "decomposed accents": CANONICAL_CSV.replace("É", "E\u0301").encode(),
    "gzip": gzip.compress(CANONICAL_CSV.encode()),
    "title and footer": f"Sales of 2021,,\n\n{CANONICAL_CSV}\nSource: made up\n".encode(),
    "padded fields": CANONICAL_CSV.replace(",,", ", ? ,").replace(",", " , ").encode(),
    "space-delimited": CANONICAL_CSV.replace(",,", ",*** ").replace(",", "   ").encode(),
    "European": "town;price;sold\nÅrhus;1.250,50 €;14.03.2021\nNA;n/a;02.01.2021\nÉvry;-3,25 €;31.12.2020\n".encode(),
    "American": 'town,price,sold\nÅrhus,"$1,250.50",3/14/2021\nNA,#N/A,1/2/2021\nÉvry,($3.25),12/31/2020\n'.encode(),
    "JSON Lines": pl.DataFrame(EXPECTED_ROWS, EXPECTED_COLUMNS, orient="row").write_ndjson().encode(),
}
REPLACEMENT_BYTES = [*(bytes([byte]) for byte in b'",;\t\r\n #.0a\0\xff{$'), b""]
# An edit is an offset, the number of bytes to delete there, and their replacement.
BYTE_EDITS = st.tuples(st.integers(0, 150), st.integers(0, 9), st.sampled_from(REPLACEMENT_BYTES))


@pytest.mark.parametrize("format_name", CONTENT_BY_FORMAT)
def test_text_format_is_detected(write_file, format_name):
    table = fl.read(write_file(CONTENT_BY_FORMAT[format_name]))
    assert table.columns == EXPECTED_COLUMNS
    assert table.rows() == EXPECTED_ROWS


def test_valid_utf_8_is_decoded_as_utf_8(write_file):
    table = fl.read(write_file("x,y\n€10,2\nfree,3\nask,4\n"))
    assert table["x"].to_list() == ["€10", "free", "ask"]


def test_named_worksheet_is_read_below_its_title(tmp_path):
    path = tmp_path / "table.xlsx"
    sheet_rows = [["Sales"], [], EXPECTED_COLUMNS, *EXPECTED_ROWS, ["Oslo", "n/a"], ["Bonn", 1 / 3]]
    with xlsxwriter.Workbook(path, {"default_date_format": "yyyy-mm-dd"}) as workbook:
        workbook.add_worksheet("notes").write(0, 0, "Synthetic")
        worksheet = workbook.add_worksheet("rows")
        for row_index, row in enumerate(sheet_rows):
            worksheet.write_row(row_index, 0, row)
    table = fl.read(path, sheet="rows")
    assert table["price"].to_list() == [1250.5, None, -3.25, None, 1 / 3]
    assert table["sold"].cast(pl.Date).to_list()[:3] == [sold for _, _, sold in EXPECTED_ROWS]


def test_open_document_spreadsheet_is_read(tmp_path):
    text_cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    number_cell = '<table:table-cell office:value-type="float" office:value="{}"/>'
    rows = [
        text_cell.format("x") + text_cell.format("y"),
        number_cell.format(1) + number_cell.format(2.5),
        number_cell.format(2) + number_cell.format(4),
    ]
    body = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
    content = f'<office:document-content><table:table table:name="s">{body}</table:table></office:document-content>'
    path = tmp_path / "table.ods"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", content)
    assert fl.read(path).rows() == [(1, 2.5), (2, 4)]


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("x,y\n01/02/2021,1\n03/04/2021,2\n05/06/2021,4\n", "`x`.*dayfirst"),
        ('x,y\n"1,234",1\n"2,345",2\n"3,456",4\n', "`x`.*decimal"),
        ("x,y\n" + "".join(f"{index}.5,{index}\n" for index in range(50)) + "oops,3\n1,2\n", "`x`, row 51.*oops"),
        ("x,y\n1,2\n3,4,5\n6,7\n8,9\n", "Line 3"),
        ("x,y\n1,2\ninf,4\n6,7\n", "row 2, `x` is infinite"),
        ("x,y\n1,a\n2,b\n", "target `y` contains text"),
        ("x,y\n", "no rows"),
        ("", "empty"),
    ],
)
def test_invalid_file_error_identifies_cause(write_file, content, expected_message):
    with pytest.raises(fl.DataError, match=expected_message):
        fl.fit(write_file(content), "y ~ x")


def test_first_data_row_with_text_token_is_not_header(write_file):
    body = "".join(f"{index},{index},{index}.5\n" for index in range(2, 40))
    table = fl.read(write_file("id,code,y\n1,A,2.5\n" + body), text=["code"])
    assert table.columns == ["id", "code", "y"]
    assert table.height == 39
    assert table.row(0) == (1, "A", 2.5)


def test_irregular_rows_late_in_large_file_are_parsed(write_file):
    lines = [f"{index % 97};{index % 13},5;plain" for index in range(700_000)]
    lines[650_000:650_003] = ["", "1,5;n/a;é", '2;3;"two\nlines"']
    text = "x;y;note\n" + "\n".join(lines)
    table = fl.read(write_file(text.encode("cp1252")))
    assert table.height == 699_999
    assert table[650_000:650_002].rows() == [(1.5, None, "é"), (2, 3, "two\nlines")]


def test_file_modified_between_passes_is_rejected(frame, tmp_path):
    path = tmp_path / "table.parquet"
    frame.write_parquet(path)
    table = fl.scan(path)
    model = fl.fit(table, "y ~ a")
    frame.head(9).write_parquet(path)
    with pytest.raises(fl.DataError, match="changed"):
        model.check(table)


@pytest.fixture(scope="module")
def corrupted_path(tmp_path_factory):
    """Hypothesis does not allow function-scoped fixtures, so all examples overwrite this path."""
    return tmp_path_factory.mktemp("corrupted") / "table"


@given(st.sampled_from(list(CONTENT_BY_FORMAT.values())), st.lists(BYTE_EDITS, max_size=5))
@pytest.mark.filterwarnings("ignore::fitline.FitlineWarning")
def test_corrupted_file_raises_only_fitline_errors(corrupted_path, content, edits):
    for offset, deleted_count, replacement in edits:
        content = content[:offset] + replacement + content[offset + deleted_count :]
    corrupted_path.write_bytes(content)
    with suppress(fl.FitlineError):
        assert fl.read(corrupted_path).height <= 10
    with suppress(fl.FitlineError):
        assert fl.fit(corrupted_path, "price").stats.n > 0


@pytest.mark.parametrize(("label", "row_count"), [("", 30), ("Total 2023", 30), ("All regions", 9000)])
class TestLastRow:
    @pytest.fixture
    def rows(self, row_count):
        return [(f"shop {index}", index % 7, index % 11 + 0.5) for index in range(row_count)]

    @pytest.fixture
    def text(self, rows):
        return "shop,x,y\n" + "".join(f"{shop},{x},{y}\n" for shop, x, y in rows)

    def test_row_of_column_sums_is_skipped(self, write_file, rows, text, label):
        x_sum = sum(x for _, x, _ in rows)
        y_sum = sum(y for _, _, y in rows)
        table = fl.read(write_file(f"{text}{label},{x_sum},{y_sum}\n"))
        assert table.rows() == rows

    def test_row_of_other_values_is_kept(self, write_file, rows, text, label):
        table = fl.read(write_file(f"{text}{label},3,4.5\n"))
        assert table.rows() == [*rows, (label or None, 3, 4.5)]


def test_subtotal_is_excluded_from_fit_with_note(write_file):
    model = fl.fit(write_file("n,x,y\na,1,2\nb,2,5\nNorth Total,3,7\nc,4,4\n"), "y ~ x")
    assert "Skipped 1 subtotal" in model.notes[0]
    assert_close(get_estimates(model), [2.5, 0.5])


def test_subtotals_after_inference_sample_are_skipped(rng, tmp_path):
    path = tmp_path / "table.csv"
    data = pl.DataFrame({"name": "shop", "x": rng.uniform(1, 2, 330_000), "y": rng.uniform(1, 2, 330_000)})
    chunks = []
    for chunk in data.iter_slices(70_000):
        subtotal = chunk.select(pl.lit("Total").alias("name"), pl.col("x", "y").sum())
        chunks += [chunk, subtotal]
    pl.concat(chunks).write_csv(path)
    assert_close(get_estimates(fl.fit(path, "y ~ x")), get_estimates(fl.fit(data, "y ~ x")))


@pytest.mark.parametrize("row_offset", [-1, 0, 1, 2, 7, 8])
def test_second_table_is_detected_near_chunk_boundary(write_file, row_offset):
    row_count = 2**18 + row_offset
    lines = [f"{index % 89:07},{index % 97:07}\n".replace("000", "100") for index in range(row_count)]
    text = "x,y\n" + "".join(lines) + "\nOther table\nx,y\n" + "".join(lines[:500])
    assert fl.fit(write_file(text, "table.csv"), "y ~ x").stats.n == row_count


@pytest.fixture
def day_first_model(write_file):
    """A model whose training file has day-first dates in `d` and thousands separators in `x`."""
    text = 'd,x,y\n16/01/2021,"2,952",1.5\n02/03/2021,"1,200",2.5\n05/06/2021,900,2\n20/07/2021,40,7\n'
    return fl.fit(write_file(text), "y ~ d + x")


def test_ambiguous_prediction_input_uses_training_format(day_first_model, write_file):
    actual = day_first_model.predict(write_file('d,x\n03/04/2021,"1,500"\n'))
    expected = day_first_model.predict({"d": [dt.date(2021, 4, 3)], "x": [1500]})
    assert_close(actual, expected)


def test_iso_date_in_prediction_input_overrides_training_format(day_first_model):
    actual = day_first_model.predict({"d": ["2021-04-03"], "x": [1500]})
    expected = day_first_model.predict({"d": [dt.date(2021, 4, 3)], "x": [1500]})
    assert_close(actual, expected)


def test_serial_number_for_date_feature_is_rejected(day_first_model):
    with pytest.raises(fl.DataError, match="`d` was a date in training"):
        day_first_model.predict({"d": [44289], "x": [1500]})


@pytest.mark.parametrize("step", [1, -1], ids=["numeric first", "text first"])
def test_column_is_text_if_any_file_has_text(write_file, step):
    paths = [write_file("g,y\n1,1.5\n2,2.5\n1,2\n", "1.csv"), write_file("g,y\na,3\nb,4\na,5\n", "2.csv")]
    model = fl.fit(paths[::step], "y ~ g")
    assert model.coef == pytest.approx({"Intercept": 1.75, "g[2]": 0.75, "g[a]": 2.25, "g[b]": 2.25})


def test_timestamp_text_is_converted_to_fractional_days(write_file):
    tokens = ["2024-03-01 6:00 AM", "2024-03-01T12:00:00", "2024-03-01 6:00 pm", "2024-03-02 02:00+02:00"]
    text = "t,y\n" + "".join(f"{token},{6 * index}\n" for index, token in enumerate(tokens))
    model = fl.fit(write_file(text, "table.csv"), "y ~ t")
    assert_close(model.coef["t"], 24)


def test_time_of_day_is_converted_to_fractional_days():
    hours = [0, 6, 12, 18]
    model = fl.fit({"t": [dt.time(hour) for hour in hours], "y": hours}, "y ~ t")
    assert_close(model.coef["t"], 24)


@pytest.mark.parametrize("time_zone", ["Europe/Berlin", "Europe/London", "America/New_York"])
def test_files_keep_local_time_across_daylight_saving_change(tmp_path, time_zone):
    for file_index, start_date in enumerate(["2024-01-01", "2024-03-01", "2024-06-01"]):
        midnights = pd.date_range(start_date, periods=40, tz=time_zone)
        pd.DataFrame({"t": midnights, "y": range(40)}).to_csv(tmp_path / f"part-{file_index}.csv", index=False)
    table = fl.read(str(tmp_path / "part-*.csv"))
    assert np.array_equal(table["t"].dt.hour(), np.zeros(120))


def test_multi_pass_fit_parses_each_chunk_once(rng, tmp_path, monkeypatch):
    path = tmp_path / "table.csv"
    row_count = 250_000
    data = pl.DataFrame(
        {
            "x": rng.standard_normal(row_count),
            "g": rng.choice(["ab", "cd"], row_count),
            "y": rng.standard_normal(row_count),
        }
    )
    data.write_csv(path)
    start_offsets = []
    parse_chunk = DelimitedTable._parse_chunk

    def record_and_parse_chunk(table, start_offset, *arguments):
        start_offsets.append(start_offset)
        return parse_chunk(table, start_offset, *arguments)

    monkeypatch.setattr(DelimitedTable, "_parse_chunk", record_and_parse_chunk)
    actual = fl.fit(path, "y ~ x + g", se="HC3")
    expected = fl.fit(data, "y ~ x + g", se="HC3")
    assert len(start_offsets) > 1
    assert len(set(start_offsets)) == len(start_offsets)
    assert_close(actual.coefficients()["std_error"], expected.coefficients()["std_error"])
