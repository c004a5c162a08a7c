"""Small synthetic example data sets. `scripts/make_examples.py` writes them."""

from pathlib import Path
from typing import Literal

from fitline.errors import validate_choice

ExampleName = Literal["snowfall", "cities", "advertising", "houses"]
EXAMPLE_FORMULAS: dict[ExampleName, str] = {
    "snowfall": "snowfall ~ degrees",
    "cities": "area ~ population",
    "advertising": "sales ~ tv + radio + newspaper",
    "houses": "price ~ area + age + rooms",
}


def example(name: ExampleName) -> Path:
    """Return the path of a synthetic data set that ships with fitline.

    Args:
        name: "snowfall", "cities", "advertising" or "houses".

    Returns:
        The path of its CSV file.

    Raises:
        FitlineError: `name` is not one of the examples.

    Example:
        >>> fl.read(fl.example("advertising")).columns
        ['tv', 'radio', 'newspaper', 'sales']
    """
    validate_choice("example", name, list(EXAMPLE_FORMULAS))
    return Path(__file__).with_name(f"{name}.csv")
