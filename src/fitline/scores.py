"""Prediction accuracy metrics."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

import polars as pl

from fitline.text.grid import Grid
from fitline.text.numbers import format_number, format_r2
from fitline.text.pages import render_template


@dataclass(frozen=True)
class Scores:
    """Prediction accuracy metrics, in the units of the untransformed target. Prints as a table.

    Attributes:
        n: The number of rows that were scored.
        cost: Half of `mse`, which is the objective that gradient descent minimizes.
        mse: The mean squared error.
        rmse: The root mean squared error.
        mae: The mean absolute error.
        r2: The fraction of the target's variance in these rows that the model explains. It is negative if the model
            predicts worse than the mean of these rows.
        quantile_loss: The mean quantile (pinball) loss of a quantile regression; otherwise None.

    Example:
        >>> fl.line({"x": 2}).evaluate({"x": [1, 2], "y": [3, 5]}).mae
        1.0
    """

    n: int
    cost: float
    mse: float
    rmse: float
    mae: float
    r2: float
    quantile_loss: float | None = field(default=None, kw_only=True)

    def _build_grid(self) -> Grid:
        return build_scores_grid({"evaluated": self})

    def __str__(self) -> str:
        return str(self._build_grid())

    def _repr_html_(self) -> str:
        return render_template("notebook.html", grid=self._build_grid())


@dataclass(frozen=True)
class Validation(Scores):
    """`Scores` pooled over all held-out rows, with R² relative to their overall mean.

    Attributes:
        n, cost, mse, rmse, mae, r2, quantile_loss: As in `Scores`.
        folds: A table of each fold's `n`, `mse`, `rmse`, `mae` and `r2`.

    Example:
        >>> fl.cross_validate(houses, "price ~ area", folds=4).folds["n"].to_list()
        [100, 100, 100, 100]
    """

    folds: pl.DataFrame = field(repr=False, compare=False)

    def _build_grid(self) -> Grid:
        return build_scores_grid({"held out": self})


def build_validation(pooled_scores: Scores, fold_scores: Sequence[Scores]) -> Validation:
    """Combine the scores of all held-out rows with a table of the scores of each fold."""
    fold_table = pl.DataFrame([asdict(scores) for scores in fold_scores]).drop("cost")
    if pooled_scores.quantile_loss is None:
        fold_table = fold_table.drop("quantile_loss")
    return Validation(**asdict(pooled_scores), folds=fold_table.with_row_index("fold", offset=1))


def build_scores_grid(scores_by_label: dict[str, Scores], *, include_cost: bool = True) -> Grid:
    """Build a table with one row per entry of `scores_by_label`."""
    header = ["Rows", "n", "RMSE", "MAE", "R²"]
    if include_cost:
        header.append("Cost")
    first_scores = next(iter(scores_by_label.values()))
    if first_scores.quantile_loss is not None:
        header.append("Quantile loss")
    rows = [[label, *_format_scores(scores, include_cost)] for label, scores in scores_by_label.items()]
    return Grid(header, rows)


def _format_scores(scores: Scores, include_cost: bool) -> list[str]:
    cells = [f"{scores.n:,}", format_number(scores.rmse), format_number(scores.mae), format_r2(scores.r2)]
    if include_cost:
        cells.append(format_number(scores.cost))
    if scores.quantile_loss is not None:
        cells.append(format_number(scores.quantile_loss))
    return cells
