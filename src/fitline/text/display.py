"""How results that are plain text appear in a notebook."""

from typing import Any

from fitline.text.pages import render_template


class Displayable:
    """A result that Jupyter and IPython show as its `str`."""

    def _repr_html_(self) -> str:
        return render_template("notebook.html", text="".join(str(self)))

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        printer.text(str(self))


class DisplayText(Displayable, str):
    """A string that a notebook shows with its line breaks, and without quotes."""
