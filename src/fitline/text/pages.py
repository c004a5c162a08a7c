"""HTML rendering with Jinja templates. Values are escaped unless a template marks them as safe."""

from functools import cache
from typing import TYPE_CHECKING

from fitline.errors import printable
from fitline.text.grid import add_direction_marks
from fitline.text.numbers import format_percentage

if TYPE_CHECKING:
    from jinja2 import Environment


def _sanitize_value(value: object) -> object:
    """Escape control characters and add direction marks in a plain string. `Markup` is left unchanged."""
    if type(value) is str:
        return add_direction_marks(printable(value))
    return value


@cache
def _get_environment() -> "Environment":
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader("fitline"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_sanitize_value,
    )
    environment.filters["percentage"] = format_percentage
    return environment


def render_template(template_name: str, **values: object) -> str:
    """Render the template file `template_name` to an HTML page or fragment."""
    return _get_environment().get_template(template_name).render(values)
