"""Learn the parameters of stateful transforms, such as knots and clipping ranges. The target's values are not used."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from fitline.arrays import Floats
from fitline.data.aggregation import Aggregation, ColumnRequest
from fitline.data.batch import Batch
from fitline.data.collect import TopRows
from fitline.data.table import Table
from fitline.design.complete_cases import get_weights_and_counts, select_complete_cases, validate_finite_values
from fitline.design.design import Design, expand_terms, get_stateful_nodes
from fitline.formula.curves import EmpiricalDistribution
from fitline.formula.expression import Node, walk_postorder
from fitline.formula.operations import evaluate_node, get_operation

_SAMPLE_SIZE = 200_000  # up to this row count, knots are exact quantiles
_MAX_BUFFERED_ROWS = 1.5 * _SAMPLE_SIZE  # merging samples copies them all, so it is deferred until this size

_LearnedParameters = Mapping[Node, tuple[float, ...]]


@dataclass(frozen=True)
class _ExpressionSummary:
    """The exact ranges of some expressions, and random samples of their values.

    Attributes:
        minimums: Shape (expression_count,).
        maximums: Shape (expression_count,).
        samples: Samples that are not merged yet. The values of each have shape (expression_count + 1, sample_size):
            the expressions in order, then the frequency weights.
    """

    minimums: Floats
    maximums: Floats
    samples: tuple[TopRows, ...]


@dataclass(frozen=True)
class _ExpressionSummaryAggregation(Aggregation[_ExpressionSummary]):
    """Summarize `expressions` over the complete cases of `design`."""

    design: Design
    expressions: tuple[Node, ...]
    column_request: ColumnRequest

    @property
    def required_columns(self) -> ColumnRequest:
        return self.column_request

    def compute_batch(self, batch: Batch) -> _ExpressionSummary | None:
        complete_batch, _ = select_complete_cases(self.design, self.design.prepare_batch(batch))
        validate_finite_values(self.design, complete_batch)
        if not complete_batch.row_count:
            return None
        values = np.array([evaluate_node(expression, complete_batch) for expression in self.expressions])
        _, frequencies = get_weights_and_counts(self.design.weighting, complete_batch)
        if frequencies is None:
            frequencies = np.ones(complete_batch.row_count)
        sample = TopRows.from_random_sample(_SAMPLE_SIZE, complete_batch.row_indices, [*values, frequencies])
        return _ExpressionSummary(values.min(axis=1), values.max(axis=1), (sample,))

    def merge(self, earlier: _ExpressionSummary, later: _ExpressionSummary) -> _ExpressionSummary:
        samples = earlier.samples + later.samples
        if sum(len(sample.keys) for sample in samples) > _MAX_BUFFERED_ROWS:
            samples = (TopRows.merge(*samples),)
        minimums = np.minimum(earlier.minimums, later.minimums)
        maximums = np.maximum(earlier.maximums, later.maximums)
        return _ExpressionSummary(minimums, maximums, samples)


def learn_knots(design: Design, table: Table) -> Design:
    """Learn the parameters of each spline(), curve(), held() and centered(), with one pass per nesting depth."""
    pending_nodes = get_stateful_nodes(design)
    if not pending_nodes:
        return design
    parameters: dict[Node, tuple[float, ...]] = {}
    while pending_nodes:
        ready_nodes = [
            node
            for node in pending_nodes
            if not any(descendant in pending_nodes for descendant in walk_postorder(node.args[0]))
        ]
        parameters |= _learn_parameters(design, table, ready_nodes, parameters)
        pending_nodes = [node for node in pending_nodes if node not in parameters]
    terms = tuple(tuple(_bind_parameters(factor, parameters) for factor in term) for term in design.formula.terms)
    return replace(design, components=expand_terms(terms))


def _learn_parameters(
    design: Design, table: Table, nodes: list[Node], inner_parameters: _LearnedParameters
) -> _LearnedParameters:
    """Learn the parameters of `nodes` in one pass. `inner_parameters` covers every transform nested in them."""
    arguments = {node: _bind_parameters(node.args[0], inner_parameters) for node in nodes}
    expressions = tuple(dict.fromkeys(arguments.values()))
    unexpanded_terms = tuple(
        tuple(_bind_parameters(_unwrap_basis_expansion(factor), inner_parameters) for factor in term)
        for term in design.formula.terms
    )
    unexpanded_design = replace(design, components=expand_terms(unexpanded_terms))
    summary = table.aggregate(
        _ExpressionSummaryAggregation(unexpanded_design, expressions, design.build_column_request())
    )
    sample = TopRows.merge(*summary.samples).values
    frequencies = sample[-1]

    parameters = {}
    for node, argument in arguments.items():
        index = expressions.index(argument)
        minimum = float(summary.minimums[index])
        maximum = float(summary.maximums[index])
        distribution = EmpiricalDistribution(minimum, maximum, sample[index], frequencies)
        learn = get_operation(node).learn_values
        parameters[node] = learn(node, distribution) if learn else node.values
    return parameters


def _unwrap_basis_expansion(factor: Node) -> Node:
    """Replace a basis expansion such as spline(x), which cannot be evaluated without its knots, by its argument."""
    operation = get_operation(factor)
    return factor.args[0] if operation.valid_sizes and operation.learn_values else factor


def _bind_parameters(node: Node, parameters: _LearnedParameters) -> Node:
    """Return a copy of the expression tree in which each node found in `parameters` holds its learned values."""
    bound_arguments = tuple(_bind_parameters(argument, parameters) for argument in node.args)
    return node._replace(args=bound_arguments, values=parameters.get(node, node.values))
