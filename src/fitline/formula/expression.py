"""The expression tree that the parser builds, and functions to construct and traverse it."""

import re
from collections.abc import Iterator
from typing import NamedTuple

IDENTIFIER_PATTERN = r"[^\W\d][\w.]*"
# A lag is represented as a column whose name is its definition, such as lag(log(x), 12). The parser accepts that name
# without backticks.
_LAG_CALL_PATTERN = (
    rf"(?:lag|lead|diff)\((?:(?:lag|lead|diff|log|log1p|sqrt)\()*(?:{IDENTIFIER_PATTERN}|`[^`]+`)(?:(?:, \d+)?\))+"
)
_UNQUOTED_NAME_REGEX = re.compile(f"{IDENTIFIER_PATTERN}|{_LAG_CALL_PATTERN}")
_INTEGER_EXPONENTS = range(1, 100)


class Node(NamedTuple):
    """An expression tree node.

    Attributes:
        op: The operation's key in `operations.OPERATIONS`.
        args: The operands.
        name: A column name or a categorical level.
        values: The operation's numeric parameters: a constant, a size, or values learned from the training data.
    """

    op: str
    args: "tuple[Node, ...]" = ()
    name: str = ""
    values: tuple[float, ...] = ()

    @property
    def is_column(self) -> bool:
        """Whether the node is a column reference."""
        return self.op == "column"

    @property
    def is_constant(self) -> bool:
        """Whether the node is a numeric literal."""
        return self.op == "number"


def make_column_node(name: str) -> Node:
    """Return a node that references the column `name`."""
    return Node("column", name=name)


def make_constant_node(value: float) -> Node:
    """Return a node for a numeric literal."""
    return Node("number", values=(float(value),))


def make_power_node(base: Node, exponent: float) -> Node:
    """Return a node for base^exponent."""
    return Node("^", (base, make_constant_node(exponent)))


def make_missing_indicator_node(name: str) -> Node:
    """Return a node that is 1 where the column `name` is missing and 0 elsewhere."""
    return Node("missing", (make_column_node(name),))


def make_text_levels_node(name: str) -> Node:
    """Return a categorical node for the text column `name`."""
    return Node("levels", (make_column_node(name),))


def walk_postorder(node: Node) -> Iterator[Node]:
    """Yield the descendants of `node` in post-order, followed by `node`."""
    for argument in node.args:
        yield from walk_postorder(argument)
    yield node


def get_input_columns(*nodes: Node) -> tuple[str, ...]:
    """Return the distinct column names that `nodes` reference, in order of first appearance."""
    column_names: dict[str, None] = {}
    for node in nodes:
        subtree = walk_postorder(node) if node.args else [node]  # Leaves skip the generator overhead.
        for descendant in subtree:
            if descendant.is_column:
                column_names[descendant.name] = None
    return tuple(column_names)


def split_integer_power(node: Node) -> tuple[Node, int]:
    """Return (base, exponent) for a power with an integer exponent from 1 to 99, and (node, 1) otherwise.

    Enclosing I() calls are removed. Nested exponents are not multiplied: (x^2)^3 gives (x^2, 3).
    """
    if node.op == "I":
        return split_integer_power(node.args[0])
    if node.op == "^" and node.args[1].is_constant and node.args[1].values[0] in _INTEGER_EXPONENTS:
        inner_base, inner_exponent = split_integer_power(node.args[0])
        base = inner_base if inner_exponent == 1 else node.args[0]
        return base, int(node.args[1].values[0])
    return node, 1


def quote_column_name(name: str) -> str:
    """Return a column name in formula syntax, enclosed in backticks if necessary."""
    if _UNQUOTED_NAME_REGEX.fullmatch(name):
        return name
    escaped_name = name.replace("`", "``")
    return f"`{escaped_name}`"
