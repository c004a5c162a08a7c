"""Plots as Matplotlib figures. This package takes about 0.5 s to import, so callers import it lazily."""

import io
import re
import threading
import warnings
from collections.abc import Callable
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from fitline.errors import validate_choice
from fitline.output import write_atomically
from fitline.reporting.plots import curves, estimates, quantiles, residuals, series, training
from fitline.reporting.report_data import ReportData

_IMAGE_DPI = 150
# The dark-theme replacement for each light-theme color.
_DARK_COLORS = {
    "#ffffff": "#161b22",
    "#1f2933": "#e6eaef",
    "#66727f": "#a3aebb",
    "#e4e8ec": "#303945",
    "#0072b2": "#56b4e9",
}
PLOT_FUNCTIONS: dict[str, Callable[[ReportData], Figure]] = {
    "fit": residuals.plot_fit,
    "residuals": residuals.plot_residuals,
    "qq": residuals.plot_normal_qq,
    "scale": residuals.plot_scale_location,
    "order": residuals.plot_residuals_in_order,
    "series": series.plot_series,
    "autocorrelation": series.plot_autocorrelation,
    "influence": residuals.plot_influence,
    "coefficients": estimates.plot_coefficients,
    "effects": estimates.plot_marginal_effects,
    "importance": estimates.plot_importance,
    "random_effects": estimates.plot_random_effects,
    "event_study": estimates.plot_event_study,
    "added_variable": residuals.plot_added_variable,
    "curve": curves.plot_prediction_curve,
    "means": curves.plot_marginal_means,
    "quantiles": quantiles.plot_quantile_coefficients,
    "cost": training.plot_cost_history,
    "contour": training.plot_cost_contours,
    "path": training.plot_regularization_path,
}


def draw_plot(report_data: ReportData, kind: str) -> Figure:
    """Draw the plot named `kind`, a key of `PLOT_FUNCTIONS`."""
    validate_choice("kind", kind, list(PLOT_FUNCTIONS))
    return PLOT_FUNCTIONS[kind](report_data)


_RC_LOCK = threading.Lock()  # Matplotlib's settings are global to the process.


def render_image(figure: Figure, image_format: str) -> bytes:
    """Render the figure as "png" or "svg". SVG text uses the viewer's fonts, which cover all writing systems."""
    image = io.BytesIO()
    with _RC_LOCK, rc_context({"svg.fonttype": "none", "svg.hashsalt": "fitline"}), warnings.catch_warnings():
        if image_format == "svg":
            warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(image, format=image_format, dpi=_IMAGE_DPI, metadata={"Date": None})
    return image.getvalue()


def write_image(figure: Figure, path: Path) -> None:
    """Write the figure atomically, in the format that the extension of `path` specifies."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(render_image(figure, path.suffix[1:].lower()))


def render_themed_svg(figure: Figure) -> str:
    """Render the figure as SVG that follows the viewer's `prefers-color-scheme` setting."""
    svg = render_image(figure, "svg").decode()
    svg = re.sub(r'<\w+ [^<>]*style="[^<>]*>', _replace_colors_with_variables, svg)
    dark_variables = "".join(f"--c{light[1:]}:{dark};" for light, dark in _DARK_COLORS.items())
    dark_theme = f"@media screen and (prefers-color-scheme:dark){{svg{{{dark_variables}}}}}"
    return svg.replace("</style>", f"{dark_theme}</style>", 1)


def _replace_colors_with_variables(tag: re.Match[str]) -> str:
    """Replace each themed color in an SVG tag by a CSS variable that defaults to that color."""
    return re.sub("|".join(_DARK_COLORS), lambda color: f"var(--c{color[0][1:]}, {color[0]})", tag[0])
