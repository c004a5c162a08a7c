"""Text tables, line wrapping and text charts, for terminals and HTML pages."""

import re
import shutil
import textwrap
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from fitline.arrays import Floats
from fitline.errors import printable
from fitline.text.numbers import format_number, format_p_value

_MIN_TEXT_WIDTH = 30
_MAX_TEXT_WIDTH = 100
_UNLIMITED_WIDTH = 10**9
_MIN_LABEL_WIDTH = 10
_MAX_CELL_LENGTH = 200
_COLUMN_SEPARATOR = "  "

_RIGHT_TO_LEFT_WORD = "[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]+"
_RIGHT_TO_LEFT_PATTERN = re.compile(f"{_RIGHT_TO_LEFT_WORD}(?:[ _-]{_RIGHT_TO_LEFT_WORD})*")
_LEFT_TO_RIGHT_MARK = "\u200e"
_NUMERIC_PATTERN = re.compile(r"[<-]?[\d,]*(\.\d+)?(e[-+]\d+)?%?|–|-?inf")

_BAR_CHARACTERS = " ▁▂▃▄▅▆▇█"
_BAR_STEPS_PER_LINE = len(_BAR_CHARACTERS) - 1
_MAX_CHART_WIDTH = 60
_CHART_HEIGHT = 6
_CHART_AXIS_WIDTH = 16
_LOG_SCALE_RATIO = 100


@dataclass(frozen=True)
class Grid:
    """A table of formatted cells. Numeric columns are aligned on the decimal point, and other columns on the left."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    omitted_row_count: int = 0

    @staticmethod
    def from_frame(frame: pl.DataFrame, digits: int = 5) -> "Grid":
        """Format a data frame, with floats rounded to `digits` significant digits."""
        rows = [
            [_format_cell(column_name, value, digits) for column_name, value in row.items()]
            for row in frame.iter_rows(named=True)
        ]
        return Grid(frame.columns, rows)

    def head(self, max_rows: int) -> "Grid":
        """Return the first `max_rows` rows, with cells truncated to `_MAX_CELL_LENGTH`."""
        columns = zip(*self.rows[:max_rows], strict=True)
        truncated_columns = [truncate_uniquely(cells, _MAX_CELL_LENGTH) for cells in columns]
        rows = list(zip(*truncated_columns, strict=True))
        return Grid(self.header, rows, max(0, len(self.rows) - max_rows))

    def is_numeric(self, column_index: int) -> bool:
        """Return whether every cell of a column is a number or empty."""
        return all(_NUMERIC_PATTERN.fullmatch(row[column_index]) for row in self.rows)

    def __str__(self) -> str:
        """Format the table. In a narrow terminal, long row labels get their own line and excess columns wrap below."""
        labels, *columns = [self._align_column(index) for index in range(len(self.header))]
        max_width = _get_terminal_width() or _UNLIMITED_WIDTH
        available_width = max_width - sum(map(_measure_column_width, columns))
        label_width = min(_measure_display_width(labels[0]), max(available_width, _MIN_LABEL_WIDTH))
        column_groups = _group_columns(columns, max_width - label_width)
        return "\n\n".join(_format_column_group(labels, group, label_width, max_width) for group in column_groups)

    def _align_column(self, column_index: int) -> list[str]:
        """Return the heading and the cells of a column, padded to equal width."""
        heading = self.header[column_index]
        cells = [escape_line(row[column_index]) for row in self.rows]
        if not self.is_numeric(column_index):
            return _align_left([escape_line(heading), *cells])
        cells = [heading, *_align_decimal_points(cells)]
        width = max(map(len, cells))
        return [cell.rjust(width) for cell in cells]


def get_text_width() -> int:
    """Return the width to wrap text at: the terminal width, clipped to a readable range."""
    width = _get_terminal_width() or _MAX_TEXT_WIDTH
    return max(_MIN_TEXT_WIDTH, min(width, _MAX_TEXT_WIDTH))


def escape_line(text: str) -> str:
    """Escape control characters, including newlines."""
    return printable(text).replace("\n", "\\n")


def truncate_text(text: str, max_length: int) -> str:
    """Escape `text` to one line, and replace its middle with an ellipsis if it is longer than `max_length`."""
    text = escape_line(text)
    if len(text) <= max_length:
        return text
    half_length = max_length // 2
    return f"{text[: half_length - 1]}…{text[-half_length:]}"


def truncate_uniquely(names: Sequence[str], max_length: int) -> list[str]:
    """Truncate `names`, and append a number to distinct names that become identical."""
    truncated_names = [truncate_text(name, max_length) for name in names]
    numbers_by_truncation: dict[str, dict[str, int]] = {}
    for name, truncated_name in zip(names, truncated_names, strict=True):
        numbers = numbers_by_truncation.setdefault(truncated_name, {})
        numbers.setdefault(name, len(numbers) + 1)
    unique_names = []
    for name, truncated_name in zip(names, truncated_names, strict=True):
        numbers = numbers_by_truncation[truncated_name]
        unique_names.append(f"{truncated_name} ({numbers[name]})" if len(numbers) > 1 else truncated_name)
    return unique_names


def wrapped(text: str, indent: str = "") -> str:
    """Wrap a paragraph to the terminal width. `indent`, such as "- ", prefixes the first line; the others align."""
    return textwrap.fill(
        escape_line(text),
        get_text_width(),
        initial_indent=indent,
        subsequent_indent=" " * len(indent),
        break_on_hyphens=False,
        break_long_words=False,
    )


def add_direction_marks(text: str) -> str:
    """Append a left-to-right mark to each run of right-to-left letters, so that a following number stays in order."""
    if text.isascii():
        return text
    return _RIGHT_TO_LEFT_PATTERN.sub(rf"\g<0>{_LEFT_TO_RIGHT_MARK}", text)


def format_cost_curve(epochs: Floats, costs: Floats) -> str:
    """Draw a bar chart of `costs` by epoch, on a log scale if they span more than a factor of 100."""
    max_width = min(_MAX_CHART_WIDTH, get_text_width() - _CHART_AXIS_WIDTH)
    sampled_epochs = np.linspace(0, epochs[-1], min(max_width, len(costs)))
    sampled_costs = np.interp(sampled_epochs, epochs, costs)
    is_log_scale = sampled_costs.max() > _LOG_SCALE_RATIO * sampled_costs.min() > 0
    heights = np.log(sampled_costs) if is_log_scale else sampled_costs
    relative_heights = (heights - heights.min()) / (np.ptp(heights) or 1.0)
    bar_steps = 1 + np.rint(relative_heights * (_BAR_STEPS_PER_LINE * _CHART_HEIGHT - 1)).astype(int)
    bar_steps = np.repeat(bar_steps, max_width // len(bar_steps))

    labels = [""] * _CHART_HEIGHT  # from the bottom line to the top
    labels[0] = format_number(sampled_costs.min())
    labels[-1] = format_number(sampled_costs.max())
    label_width = max(map(len, labels))
    lines = ["Cost by epoch (log scale)" if is_log_scale else "Cost by epoch"]
    for line_index in reversed(range(_CHART_HEIGHT)):
        line_steps = (bar_steps - _BAR_STEPS_PER_LINE * line_index).clip(0, _BAR_STEPS_PER_LINE)
        bars = "".join(_BAR_CHARACTERS[step] for step in line_steps).rstrip()
        lines.append(f"{labels[line_index]:>{label_width}} │{bars}")
    last_epoch_label = f"{epochs[-1]:,.0f}".rjust(len(bar_steps) - 1)
    lines.append(f"{'':{label_width}}  0{last_epoch_label}")
    return "\n".join(lines)


def _get_terminal_width() -> int:
    """Return the terminal width in characters, or zero if the output is not a terminal."""
    return shutil.get_terminal_size((0, 0)).columns


def _measure_display_width(text: str) -> int:
    """Count terminal cells: zero for a combining character and two for a wide East Asian character."""
    if text.isascii():
        return len(text)
    width = 0
    for character in text:
        if not unicodedata.combining(character):
            width += 2 if unicodedata.east_asian_width(character) in ("W", "F") else 1
    return width


def _measure_column_width(aligned_column: list[str]) -> int:
    """Return the display width of a column, including its separator."""
    return _measure_display_width(aligned_column[0]) + len(_COLUMN_SEPARATOR)


def _format_cell(column_name: str, value: object, digits: int) -> str:
    if isinstance(value, float):
        return format_p_value(value) if column_name == "p_value" else format_number(value, digits)
    return "" if value is None else str(value)


def _pad_right(text: str, width: int) -> str:
    return text + " " * (width - _measure_display_width(text))


def _align_left(cells: list[str]) -> list[str]:
    width = max(map(_measure_display_width, cells), default=0)
    return [_pad_right(cell, width) for cell in cells]


def _align_decimal_points(cells: list[str]) -> list[str]:
    integer_lengths = [len(re.split(r"[.e]", cell)[0]) for cell in cells]
    max_length = max(integer_lengths, default=0)
    return _align_left(
        [" " * (max_length - length) + cell for cell, length in zip(cells, integer_lengths, strict=True)]
    )


def _group_columns(columns: list[list[str]], max_width: int) -> list[list[list[str]]]:
    """Split aligned columns into consecutive groups that fit in `max_width`. A wider column forms its own group."""
    groups: list[list[list[str]]] = [[]]
    group_width = 0
    for column in columns:
        column_width = _measure_column_width(column)
        if groups[-1] and group_width + column_width > max_width:
            groups.append([])
            group_width = 0
        groups[-1].append(column)
        group_width += column_width
    return groups


def _format_column_group(labels: list[str], columns: list[list[str]], label_width: int, max_width: int) -> str:
    """Format row labels and aligned columns, with a rule below the header."""
    rows = []
    for label, *cells in zip(map(str.rstrip, labels), *columns, strict=True):
        label_lines = ""
        if _measure_display_width(label) > label_width:
            label_lines = textwrap.fill(label, max_width) + "\n"
            label = ""
        line = _COLUMN_SEPARATOR.join([_pad_right(label, label_width), *cells]).rstrip()
        rows.append(label_lines + line)
    rule_width = max(_measure_display_width(line) for row in rows for line in row.split("\n"))
    return "\n".join([rows[0], "─" * rule_width, *rows[1:]])
