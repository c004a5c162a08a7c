"""Standard output, exit statuses and output files of the commands."""

import io
import json
import os
import pty
import re
import resource
import signal
import subprocess
import time
import zipfile

import numpy as np
import polars as pl
import pytest
from oracles import assert_close, get_estimates

import fitline as fl

FORMULA = "y ~ a + zone"
FORMULA_LABEL = "=1+1"  # a spreadsheet would evaluate it


def parse_csv(text):
    return pl.read_csv(io.StringIO(text))


def list_file_names(directory):
    return {path.name for path in directory.rglob("*")}


@pytest.fixture
def saved_model(frame, tmp_path):
    """A model that is also saved as model.json in the working directory of `cli`."""
    model = fl.fit(frame, FORMULA)
    model.save(tmp_path / "model.json")
    return model


def test_fit_then_update_from_stdin_matches_fit_of_all_rows(cli, frame, tmp_path):
    cli("fit", "-", FORMULA, "--save", "model.json", input=frame[:200].write_csv())
    cli("update", "model.json", "-", "--save", "model.json", input=frame[200:].write_csv())
    actual = fl.load(tmp_path / "model.json")
    expected = fl.fit(frame, FORMULA)
    assert_close(get_estimates(actual), get_estimates(expected))
    assert_close(actual.intervals(frame)["pi_low"], expected.intervals(frame)["pi_low"])


def test_predict_appends_intervals_to_input_columns(cli, frame, saved_model):
    output = parse_csv(cli("predict", "model.json", "rows.csv").stdout)
    assert output.columns[: frame.width] == frame.columns
    assert_close(output["pi_low"], saved_model.intervals(frame)["pi_low"])


def test_evaluate_on_training_rows_prints_training_rmse(cli, saved_model):
    output = json.loads(cli("evaluate", "model.json", "rows.csv", "--json").stdout)
    assert_close(output["rmse"], saved_model.stats.rmse)


@pytest.mark.usefixtures("saved_model")
def test_export_prints_sql_statement(cli, tmp_path):
    actual = cli("export", "model.json", "--sql", "t").stdout.strip()
    assert actual == fl.load(tmp_path / "model.json").to_sql("t") + ";"


def test_json_output_contains_each_requested_section(cli, frame):
    flags = ["--test", "20%", "--folds", "5", "--anova", "--effects", "--wald", "a = 2", "--cluster", "firm", "--json"]
    output = json.loads(cli("fit", "rows.csv", "y ~ a", *flags).stdout)
    train, test = fl.split(frame)
    model = fl.fit(train, "y ~ a", se=fl.Cluster("firm"))
    assert_close(output["test"]["rmse"], model.evaluate(test).rmse)
    assert output["cross_validation"]["n"] == 240
    assert_close(output["anova"][0]["f"], model.anova()["f"][0])
    assert_close(output["effects"][0]["effect"], model.coef["a"])
    assert_close(output["wald"]["f"], model.wald_test("a = 2").f)


def test_strict_check_exits_with_status_1_on_failure(cli, frame):
    quadratic_frame = frame.with_columns(y=pl.col("y") + pl.col("a") ** 2)
    result = cli("check", "-", "y ~ a + b", "--strict", status=1, input=quadratic_frame.write_csv())
    assert re.findall(r"^FAIL +(\w+)", result.stdout, re.MULTILINE) == ["Linearity"]
    assert "y ~ a + b + a^2" in result.stdout


def test_strict_check_exits_with_status_0_for_correct_model(cli):
    cli("check", "rows.csv", "y ~ a + b + zone", "--strict", status=0)


def test_diverged_descent_writes_history(cli, tmp_path):
    flags = ["--solver", "gd", "--learning-rate", "5", "--history", "history.csv"]
    result = cli("fit", "rows.csv", "y ~ a", *flags, status=2)
    costs = pl.read_csv(tmp_path / "history.csv")["cost"]
    assert "`learning_rate` is 5, and the largest stable rate here is 2." in result.stderr
    assert costs.is_sorted()
    # The standardized Hessian is the identity, so each epoch multiplies the suboptimality by (1 - 5)² = 16.
    cost_increments = np.diff(costs)
    assert_close(cost_increments[1:] / cost_increments[:-1], np.full(8, 16))


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        (["--save", "rows.csv"], "rows.csv would be overwritten"),
        (["--report", "rows.csv"], "rows.csv would be overwritten"),
        (["--plot", "p.gif"], "Cannot infer the image format of p.gif"),
        (["--epochs", "3"], "--epochs applies only to gradient descent"),
        (["--test", "7"], "`test` must be strictly between 0 and 1; got 7"),
        (["--weights", "nope"], "No column `nope`"),
    ],
)
def test_invalid_option_exits_with_status_2_without_writing(cli, frame, tmp_path, flags, expected_message):
    result = cli("fit", "rows.csv", "y ~ a", *flags, status=2)
    assert result.stderr.startswith(f"Error: {expected_message}")
    assert [path.read_text() for path in tmp_path.iterdir()] == [frame.write_csv()]


class TestSpecialCharacters:
    @pytest.fixture(autouse=True)
    def special_frame(self, frame, tmp_path):
        """Rows with a formula and a terminal escape sequence as labels, saved as special.csv with their model."""
        labels = pl.col("zone").replace({"north": FORMULA_LABEL, "west": "x\x1b[2J"})
        special_frame = frame.with_columns(zone=labels, prediction=-1)
        special_frame.write_csv(tmp_path / "special.csv")
        fl.fit(tmp_path / "special.csv", "y ~ zone").save(tmp_path / "model.json")
        return special_frame

    def test_summary_contains_no_escape_character(self, cli):
        assert "\x1b" not in cli("fit", "special.csv", "y ~ zone").stdout

    def test_csv_output_changes_only_formula_cells(self, cli, special_frame):
        output = parse_csv(cli("predict", "model.json", "special.csv").stdout)
        expected_labels = special_frame["zone"].replace({FORMULA_LABEL: f"'{FORMULA_LABEL}"})
        assert output["zone"].to_list() == expected_labels.to_list()
        assert (output["prediction"] == -1).all()

    def test_workbook_output_stores_formula_as_text(self, cli, tmp_path):
        cli("predict", "model.json", "special.csv", "-o", "output.xlsx")
        with zipfile.ZipFile(tmp_path / "output.xlsx") as archive:
            worksheet_xml = archive.read("xl/worksheets/sheet1.xml").decode()
        assert FORMULA_LABEL in worksheet_xml
        assert "<f>" not in worksheet_xml


def limit_file_size():
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))


@pytest.mark.usefixtures("saved_model")
@pytest.mark.parametrize("file_name", ["output.csv", "output.parquet", "output.xlsx"])
def test_failed_write_preserves_existing_file(cli, tmp_path, file_name):
    output_path = tmp_path / file_name
    output_path.write_text("old")
    cli("predict", "model.json", "rows.csv", "-o", file_name, status=2, preexec_fn=limit_file_size)
    assert output_path.read_text() == "old"
    assert list_file_names(tmp_path) == {"rows.csv", "model.json", file_name}


@pytest.fixture
def start_prediction(program, frame, tmp_path):
    """Return a function that starts `predict` on a large gzip file, which it decompresses into TMPDIR."""
    pl.concat([frame] * 4000).write_csv(tmp_path / "large.gz", compression="gzip", compression_level=1)
    fl.fit(frame, "y ~ a").save(tmp_path / "model.json")
    temporary_directory = tmp_path / "temporary"
    temporary_directory.mkdir()

    def start_process(*flags):
        return subprocess.Popen(
            [program, "predict", "model.json", "large.gz", *flags],
            cwd=tmp_path,
            env=os.environ | {"TMPDIR": str(temporary_directory)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )

    return start_process


def test_sigint_exits_with_status_130_and_removes_temporary_files(start_prediction, tmp_path):
    process = start_prediction("-o", "output.csv.gz")
    # The output is written to a hidden file first.
    while process.poll() is None and not list(tmp_path.glob(".*")):
        time.sleep(0.01)
    process.send_signal(signal.SIGINT)
    _, stderr = process.communicate()
    assert b"Traceback" not in stderr
    assert process.returncode == 130
    assert list_file_names(tmp_path) == {"large.gz", "model.json", "temporary"}


def test_broken_pipe_exits_with_status_0_and_removes_temporary_files(start_prediction, tmp_path):
    with start_prediction() as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.stderr.read() == b""
        assert process.wait() == 0
    assert list_file_names(tmp_path / "temporary") == set()


def test_terminal_shows_cost_during_descent(program, frame, tmp_path):
    frame.write_csv(tmp_path / "rows.csv")
    controller_fd, terminal_fd = pty.openpty()
    flags = ["--solver", "gd", "--learning-rate", "1e-6", "--epochs", "400000", "--tolerance", "0"]
    subprocess.run(
        [program, "fit", "rows.csv", "y ~ a", *flags],
        cwd=tmp_path,
        stderr=terminal_fd,
        stdout=subprocess.DEVNULL,
        check=True,
        env=os.environ | {"TERM": "xterm"},
    )
    os.close(terminal_fd)
    terminal_output = os.read(controller_fd, 100_000).decode(errors="replace")
    os.close(controller_fd)
    costs = [float(token) for token in re.findall(r"cost (\d+\.?\d*)", terminal_output)]
    initial_cost = (frame["y"] ** 2).mean() / 2
    assert costs
    assert costs == sorted(costs, reverse=True)
    assert initial_cost / 3 < costs[-1] < initial_cost
