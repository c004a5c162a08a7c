"""Sufficient statistics from one GROUP BY statement.

The database sums the shifted cross-products of the numeric columns in each cell, which is a combination of the raw
values of the categorical inputs. The cells are then encoded like any rows, so labels are normalized in one place.
"""

from dataclasses import dataclass, replace
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np

from fitline.arrays import Floats, Ints, Mask
from fitline.backends.sql import RowsRequiredError, SqlTable
from fitline.caching import cached_property
from fitline.data.batch import Batch
from fitline.data.collect import collect_frame
from fitline.data.memory import MemoryTable
from fitline.design.batch_statistics import MAX_SUM_OF_SQUARES, MIN_SUM_OF_SQUARES
from fitline.design.complete_cases import ZERO_WEIGHT_REASON
from fitline.design.design import Design
from fitline.design.design_batch import CONSTANT_KEY, TARGET_KEY, encode_dummies
from fitline.design.design_spec import get_factor_id
from fitline.design.sql_inputs import SqlWriter
from fitline.formula.expression import Node, get_input_columns, walk_postorder
from fitline.formula.operations import evaluate_categorical, evaluate_node, get_operation, is_categorical
from fitline.formula.sql import format_float_literal, get_dialect, quote_identifier
from fitline.formula.terms import validate_column_count
from fitline.linalg.sufficient_statistics import SufficientStatistics

_MAX_AGGREGATE_COUNT = 1600  # PostgreSQL allows 1,664 columns in a result.
_MAX_RESULT_ELEMENT_COUNT = 5_000_000
# A database adds rows one at a time. Beyond this many rows, its rounding error exceeds that of a blocked sum.
_SEQUENTIAL_ROW_COUNT = 65_536


class SqlStatistics(NamedTuple):
    """The fields of the fitting pass's result."""

    statistics: SufficientStatistics
    level_counts: dict[str, dict[str, int]]
    dropped_count: int
    dropped_by_reason: dict[str, int]
    ranges: dict[str, tuple[float, float]]


@dataclass(frozen=True)
class _CellQuery:
    """The statement for a design. Its variables are 1, each distinct product of numeric factors, and the target."""

    table: SqlTable
    design: Design

    @cached_property
    def products(self) -> list[tuple[Node, ...]]:
        return list(dict.fromkeys([(), *(component.numeric_factors for component in self.design.components)]))

    @cached_property
    def key_names(self) -> tuple[str, ...]:
        return get_input_columns(*filter(is_categorical, self.design.variables))

    @cached_property
    def numeric_names(self) -> tuple[str, ...]:
        design = self.design
        names = (*design.numeric_inputs, design.formula.target_column, *design.weighting.column_names)
        return tuple(dict.fromkeys(names))

    @cached_property
    def pairs(self) -> list[tuple[int, int]]:
        return list(combinations_with_replacement(range(len(self.products) + 1), 2))

    @cached_property
    def shifts(self) -> Floats:
        """Each variable's median in the first rows, and 0 for the constant."""
        names = self.numeric_names
        frame = collect_frame(self.table.preview)
        batch = MemoryTable({name: frame[self.table.resolve_column(name)] for name in names}).to_batch()
        with np.errstate(all="ignore"):
            columns = [np.prod([evaluate_node(node, batch) for node in nodes], axis=0) for nodes in self.products[1:]]
            offset = sum(evaluate_node(node, batch) for node in self.design.formula.offsets)
            columns.append(evaluate_node(self.design.formula.target, batch) - offset)
        finite_columns = [column[np.isfinite(column)] for column in columns]
        return np.array([0.0, *(np.median(column) if len(column) else 0.0 for column in finite_columns)])

    def validate_design(self) -> None:
        """Raise `RowsRequiredError` unless SQL evaluates the design as NumPy does."""
        design = self.design
        has_other_inputs = design.imputation or design.auxiliary_columns or design.weighting.count_column
        has_indicators = any(
            get_operation(node).is_indicator or (is_categorical(node) and not node.args[0].is_column)
            for expression in (*design.expressions, design.formula.target)
            for node in walk_postorder(expression)
        )
        schemas = map(self.table.get_schema, self.numeric_names)
        has_conversions = any(schema.dtype not in ("number", "boolean") or schema.temporal_unit for schema in schemas)
        if has_other_inputs or has_indicators or has_conversions:
            raise RowsRequiredError("the design has a term or an input that is not aggregated in SQL")
        if len(self.pairs) + 3 * len(self.numeric_names) + len(self.key_names) > _MAX_AGGREGATE_COUNT:
            raise RowsRequiredError("the design has too many columns for one statement")

    def _quote_column(self, name: str) -> str:
        return f"t.{quote_identifier(self.table.resolve_column(name))}"

    def _render_rows(self) -> str:
        """Render a subquery with the keys k0…, raw inputs r0…, inputs as floats n0…, and shifted variables v1…."""
        dialect = get_dialect(self.table.dialect_name)
        dialect = replace(dialect, number=dialect.typed_number, aborts_on_overflow=False)
        schemas = {name: self.table.get_schema(name) for name in self.numeric_names}
        writer = SqlWriter(replace(self.design, schemas=schemas), dialect)
        formula = self.design.formula
        variables = [" * ".join(f"({writer.render_number(node)})" for node in nodes) for nodes in self.products[1:]]
        variables.append(" - ".join(f"({writer.render_number(node)})" for node in (formula.target, *formula.offsets)))
        columns = []
        for index, name in enumerate(self.key_names):
            template = dialect.binary_text if self.table.get_schema(name).dtype == "text" else "{}"
            columns.append(f"{template.format(self._quote_column(name))} AS k{index}")
        for index, name in enumerate(self.numeric_names):
            columns += [f"{self._quote_column(name)} AS r{index}", f"{writer.render_column(name)} AS n{index}"]
        for index, variable in enumerate(variables, 1):
            columns.append(f"{variable} - {format_float_literal(self.shifts[index])} AS v{index}")
        weight_column = self.design.weighting.weight_column
        conditions = [f"{self._quote_column(name)} IS NULL" for name in self.numeric_names]
        if weight_column:
            columns.append(f"{writer.render_column(weight_column)} AS w")
            conditions.append(f"{writer.render_column(weight_column)} = 0")
        # PostgreSQL expects two groups of a Boolean. For an integer it would sort all rows.
        columns.append(f"({' OR '.join(conditions)}) AS is_dropped")
        return f"SELECT {', '.join(columns)} FROM {self.table.source_sql}"

    def fetch_cells(self) -> Batch:
        """Run the statement, and return a row for each cell. Rows that are dropped form cells of their own."""
        weight = ["w"] if self.design.weighting.weight_column else []
        variables = [f"v{index}" for index in range(1, len(self.shifts))]
        aggregates = {"row_count": "COUNT(*)", "valid_count": f"COUNT({' + '.join(variables + weight)})"}
        for index in range(len(self.numeric_names)):
            aggregates[f"count{index}"] = f"COUNT(r{index})"
            aggregates[f"min{index}"] = f"MIN(n{index})"
            aggregates[f"max{index}"] = f"MAX(n{index})"
        for pair in self.pairs:
            factors = weight + [f"v{index}" for index in pair if index]
            aggregates["sum{}_{}".format(*pair)] = f"SUM({' * '.join(factors)})" if factors else "COUNT(*)"
        if weight:
            aggregates["log_weight"] = "SUM(CASE WHEN w > 0 THEN LN(w) END)"
            aggregates["zero_count"] = "COUNT(CASE WHEN w = 0 THEN 1 END)"
        keys = ", ".join(["is_dropped", *(f"k{index}" for index in range(len(self.key_names)))])
        selection = ", ".join(f"{expression} AS {name}" for name, expression in aggregates.items())
        max_cell_count = _MAX_RESULT_ELEMENT_COUNT // len(aggregates)
        statement = f"SELECT {keys}, {selection} FROM ({self._render_rows()}) AS s GROUP BY {keys} ORDER BY {keys}"
        cells = collect_frame(self.table.fetch_in_snapshot(f"{statement}\nLIMIT {max_cell_count}"))
        if not 0 < cells.height < max_cell_count:
            raise RowsRequiredError("the categorical columns have too many combinations of levels")
        return MemoryTable(cells.to_dict()).to_batch()

    def prepare_keys(self, cells: Batch) -> Batch:
        """Return the categorical inputs of each cell, preprocessed by the design."""
        columns = {name: cells.columns[f"k{index}"] for index, name in enumerate(self.key_names)}
        for index, name in enumerate(self.key_names):
            if cells.schemas[f"k{index}"].dtype != self.table.get_schema(name).dtype:
                raise RowsRequiredError(f"the type of `{name}` varies")
        return self.design.prepare_batch(Batch(0, cells.row_count, columns, self.design.schemas))


def compute_sql_statistics(table: SqlTable, design: Design) -> SqlStatistics:
    """Compute the result of the fitting pass in the database.

    Raises:
        RowsRequiredError: If that is not possible, or if a row is invalid, since only a pass can locate it.
    """
    query = _CellQuery(table, design)
    query.validate_design()
    cells = query.fetch_cells()
    keys = query.prepare_keys(cells)
    is_kept, dropped_by_reason = _select_complete_cells(query, cells, keys)
    total_row_count = int(cells.get_numbers("row_count").sum())
    cells = cells.take_rows(is_kept)
    keys = keys.take_rows(is_kept)
    row_counts = cells.get_numbers("row_count")
    if not cells.row_count or (cells.get_numbers("valid_count") < row_counts).any():
        raise RowsRequiredError("no row is complete, or a row has an invalid value")
    ranges = {
        name: (float(cells.get_numbers(f"min{index}").min()), float(cells.get_numbers(f"max{index}").max()))
        for index, name in enumerate(query.numeric_names)
        if name in (*design.numeric_inputs, design.formula.target_column)
    }
    level_counts = {
        get_factor_id(node): evaluate_categorical(node, keys).count_levels(row_counts)
        for node in filter(is_categorical, design.variables)
    }
    statistics = _assemble_statistics(query, cells, keys)
    return SqlStatistics(statistics, level_counts, total_row_count - int(row_counts.sum()), dropped_by_reason, ranges)


def _select_complete_cells(query: _CellQuery, cells: Batch, keys: Batch) -> tuple[Mask, dict[str, int]]:
    """Return the mask of the cells to fit, and the number of dropped rows by reason."""
    row_counts = cells.get_numbers("row_count")
    is_kept = cells.get_numbers("is_dropped") == 0
    counts = {name: row_counts - cells.get_numbers(f"count{index}") for index, name in enumerate(query.numeric_names)}
    for name in query.key_names:
        is_missing = keys.find_missing(name)
        counts[name] = row_counts[is_missing]
        is_kept &= ~is_missing
    weight_column = query.design.weighting.weight_column
    if weight_column:
        counts[ZERO_WEIGHT_REASON] = cells.get_numbers("zero_count")
        if (cells.get_numbers(f"min{query.numeric_names.index(weight_column)}") < 0).any():
            raise RowsRequiredError("a weight is negative")
    return is_kept, {reason: int(values.sum()) for reason, values in counts.items() if values.any()}


def _get_cell_grams(query: _CellQuery, cells: Batch) -> Floats:
    """Return the cross-products of the variables, shape (cell_count, variable_count, variable_count)."""
    grams = np.empty((cells.row_count, len(query.shifts), len(query.shifts)))
    for row, column in query.pairs:
        grams[:, row, column] = grams[:, column, row] = cells.get_numbers(f"sum{row}_{column}")
    squares = grams.sum(axis=0).diagonal()
    if not (np.isfinite(grams).all() and ((squares > MIN_SUM_OF_SQUARES) & (squares < MAX_SUM_OF_SQUARES)).all()):
        raise RowsRequiredError("a column is constant, or its sum of squares is outside the float64 range")
    return grams


def _assemble_statistics(query: _CellQuery, cells: Batch, keys: Batch) -> SufficientStatistics:
    """Add each cell's cross-products to the entries of its columns. A column with a factor is not shifted."""
    identity = np.eye(len(query.shifts))
    column_keys = [CONSTANT_KEY, TARGET_KEY]
    origin = [0.0, query.shifts[-1]]
    combinations = [identity[0], identity[-1]]  # of the variables, for the constant, the target and each component
    column_indices: list[Ints] = [np.full(cells.row_count, index) for index in range(2)]
    for component_index, component in enumerate(query.design.components):
        variable_index = query.products.index(component.numeric_factors)
        shift = query.shifts[variable_index]
        if component.categorical_factors:
            factors = [evaluate_categorical(node, keys) for node in component.categorical_factors]
            dummies = encode_dummies(component_index, factors, None)
            column_indices.append(len(column_keys) + dummies.codes)
            column_keys.extend(dummies.keys)
            origin.extend([0.0] * len(dummies.keys))
            combinations.append(identity[variable_index] + shift * identity[0])
        else:
            column_indices.append(np.full(cells.row_count, len(column_keys)))
            column_keys.append((component_index, ()))
            origin.append(shift)
            combinations.append(identity[variable_index])
    validate_column_count(len(column_keys) - 2, "The formula")
    transform = np.array(combinations)
    cell_grams = _get_cell_grams(query, cells)
    indices = np.array(column_indices).T
    gram = np.zeros((len(column_keys), len(column_keys)))
    for combination, row_indices in zip(transform, column_indices, strict=True):
        np.add.at(gram, (row_indices[:, None], indices), combination @ cell_grams @ transform.T)
    row_counts = cells.get_numbers("row_count")
    error_factor = np.sqrt(max(1.0, row_counts.max() / _SEQUENTIAL_ROW_COUNT))
    log_weight_sum = cells.get_numbers("log_weight").sum() if "log_weight" in cells.columns else 0.0
    return SufficientStatistics(
        tuple(column_keys),
        np.array(origin),
        np.zeros(len(column_keys), dtype=int),
        ((gram + gram.T) / 2)[None],
        error_factor * gram.diagonal(),
        float(row_counts.sum()),
        float(log_weight_sum),
    )
