"""The shared plot style. The palette is Okabe and Ito's, which is safe for color vision deficiency."""

import io
from collections.abc import Sequence
from typing import Any, Literal

from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fitline.arrays import Floats
from fitline.data.text_parsing import SECONDS_PER_DAY
from fitline.reporting.report_data import ReportData
from fitline.text.grid import add_direction_marks, truncate_text, truncate_uniquely
from fitline.text.numbers import format_number

BLUE = "#0072B2"
RED = "#D55E00"
ORANGE = "#E69F00"
SKY_BLUE = "#56B4E9"
GREEN = "#009E73"
PINK = "#CC79A7"
PALETTE = (BLUE, RED, GREEN, ORANGE, PINK, SKY_BLUE)
TEXT_COLOR = "#1F2933"
GRAY = "#66727F"
LIGHT_GRAY = "#E4E8EC"
LITERAL_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # a $ in a column name does not start math mode

MAX_ITEM_LABEL_LENGTH = 34  # legend entries and the rows of a forest plot
_MAX_TITLE_LENGTH = 52
_MAX_AXIS_LABEL_LENGTH = 44
_MAX_PANEL_LABEL_LENGTH = 18
_MAX_VECTOR_POINT_COUNT = 300

# Dimensions in inches.
_FIGURE_WIDTH = 5.8
_DEFAULT_HEIGHT = 3.7
_BOTTOM_MARGIN = 0.7
_TOTAL_VERTICAL_MARGIN = 1.15
_TITLE_OFFSET = 0.28
_PANEL_HEIGHT = 1.5
_PANEL_FIGURE_MARGIN = 1.2
_PANEL_SPACING = 0.3
# Positions as fractions of the figure width.
_AXES_LEFT = 0.165
_AXES_RIGHT = 0.94


class NotebookFigure(Figure):
    """A figure that a notebook displays even if pyplot was never imported."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def create_figure(
    title: str, x_label: str, y_label: str, *, height: float = _DEFAULT_HEIGHT, left_margin: float = _AXES_LEFT
) -> tuple[Figure, Axes]:
    """Create a figure with fixed margins, which renders in half the time of an automatic layout.

    `height` is in inches, and `left_margin` is a fraction of the figure width.
    """
    figure = NotebookFigure(figsize=(_FIGURE_WIDTH, height), facecolor="white")
    bounds = (left_margin, _BOTTOM_MARGIN / height, _AXES_RIGHT - left_margin, 1 - _TOTAL_VERTICAL_MARGIN / height)
    axes = figure.add_axes(bounds)
    title = format_label(title, _MAX_TITLE_LENGTH)
    figure.text(0.02, 1 - _TITLE_OFFSET / height, title, fontsize=12, weight="bold", color=TEXT_COLOR, **LITERAL_TEXT)
    style_axes(axes, x_label, y_label)
    return figure, axes


def create_panel_figure(title: str, x_label: str, y_labels: Sequence[str]) -> tuple[Figure, list[Axes]]:
    """Create a figure with one panel for each of `y_labels`, from top to bottom."""
    panel_count = len(y_labels)
    height = _DEFAULT_HEIGHT if panel_count == 1 else _PANEL_FIGURE_MARGIN + _PANEL_HEIGHT * panel_count
    figure, placeholder_axes = create_figure(title, "", "", height=height)
    left, bottom, width, total_height = placeholder_axes.get_position().bounds
    placeholder_axes.remove()
    spacing = _PANEL_SPACING / height if panel_count > 1 else 0.0
    max_label_length = _MAX_PANEL_LABEL_LENGTH if panel_count > 1 else _MAX_AXIS_LABEL_LENGTH
    panels = []
    for index, label in enumerate(y_labels):
        panel_bottom = bottom + total_height * (panel_count - 1 - index) / panel_count
        axes = figure.add_axes((left, panel_bottom, width, total_height / panel_count - spacing))
        style_axes(axes, "", format_label(label, max_label_length))
        panels.append(axes)
    _set_axis_label(panels[-1].xaxis, x_label)
    return figure, panels


def style_axes(axes: Axes, x_label: str, y_label: str) -> None:
    """Set the axis labels, light grid lines and the tick format."""
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(GRAY)
    axes.tick_params(colors=GRAY, labelsize=9.5, length=0)
    axes.grid(color=LIGHT_GRAY, linewidth=0.8)
    axes.set_axisbelow(True)
    for axis, label in ((axes.xaxis, x_label), (axes.yaxis, y_label)):
        _set_axis_label(axis, label)
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axis.set_major_formatter(_format_tick)


def _set_axis_label(axis: Axis, label: str) -> None:
    axis.set_label_text(format_label(label, _MAX_AXIS_LABEL_LENGTH), fontsize=10.5, color=TEXT_COLOR, **LITERAL_TEXT)


def _format_tick(value: float, _position: float) -> str:
    if 1e9 <= abs(value) < 1e12:
        return format_number(value / 1e9, 9) + "bn"
    if 1e6 <= abs(value) < 1e9:
        return format_number(value / 1e6, 9) + "M"
    return format_number(float(value), 9)


def set_log_scale(axes: Axes, axis_name: Literal["x", "y"]) -> None:
    """Use a logarithmic scale on one axis, with the standard tick format."""
    axes.set(**{f"{axis_name}scale": "log"})
    axis = axes.xaxis if axis_name == "x" else axes.yaxis
    axis.set_major_formatter(_format_tick)
    axes.minorticks_off()


def format_label(text: str, max_length: int) -> str:
    """Truncate `text` to `max_length`, and add direction marks for right-to-left scripts."""
    return add_direction_marks(truncate_text(text, max_length))


def draw_scatter(axes: Axes, x: Any, y: Floats) -> None:
    """Draw points. Larger sets get smaller, more transparent markers, and are rasterized to keep SVG files small."""
    point_count = len(y)
    size, alpha = _choose_marker_size_and_alpha(point_count)
    is_rasterized = point_count > _MAX_VECTOR_POINT_COUNT
    axes.plot(x, y, "o", color=BLUE, markersize=size, markeredgewidth=0, alpha=alpha, rasterized=is_rasterized)


def _choose_marker_size_and_alpha(point_count: int) -> tuple[float, float]:
    if point_count < 150:
        return 6, 0.75
    if point_count < 1000:
        return 4.5, 0.5
    return 3.2, 0.35


def add_legend(
    axes: Axes, labels: Sequence[str], handles: Sequence[Any], location: Literal["upper left", "upper right", "best"]
) -> None:
    """Add a legend. The labels are set afterward, because Matplotlib omits a label that starts with an underscore."""
    placeholders = ["x"] * len(labels)
    legend = axes.legend(handles, placeholders, loc=location, fontsize=9, edgecolor="none", labelcolor=TEXT_COLOR)
    for text, label in zip(legend.get_texts(), truncate_uniquely(labels, MAX_ITEM_LABEL_LENGTH), strict=True):
        text.set(text=add_direction_marks(label), **LITERAL_TEXT)


def add_footnote(figure: Figure, text: str) -> None:
    """Add a note in the lower right corner of the figure."""
    figure.text(0.98, 0.012, text, ha="right", fontsize=8, color=GRAY, **LITERAL_TEXT)


def restore_dates(report_data: ReportData, name: str | None, values: Floats) -> Any:
    """Convert `values` from days to datetime64 if `name` is a date column. Otherwise return them unchanged."""
    if name and report_data.required_table.get_schema(name).dtype == "date":
        return (values * SECONDS_PER_DAY).astype("M8[s]")
    return values


def set_date_ticks(axes: Axes, values: Any) -> None:
    """Use date ticks on the x axis if `values` have a datetime64 dtype."""
    if values.dtype.kind == "M":
        locator = AutoDateLocator(maxticks=7)
        axes.xaxis.set_major_locator(locator)
        axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))
