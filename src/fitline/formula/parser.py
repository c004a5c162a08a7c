"""A recursive descent parser for formulas. Formula text is never executed as code.

Inside function calls, operators are arithmetic. Outside, they combine terms and produce structural nodes, which the
`terms` module expands:

    "terms"         a + b
    "without"       - a
    "cross"         a * b
    "by"            a:b
    "others"        .
    "parts"         sections separated by |
    "absorbed"      the fixed effects section
    "instrumented"  the section endogenous ~ instruments
"""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import date
from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple, NoReturn

from fitline.errors import FormulaError, format_name_list
from fitline.formula import seasons
from fitline.formula.expression import (
    Node,
    get_input_columns,
    make_column_node,
    make_constant_node,
    quote_column_name,
    walk_postorder,
)
from fitline.formula.operations import COMPARISONS, OPERATIONS, format_node, get_operation, is_categorical
from fitline.formula.tokenizer import Token, format_error_at_token, tokenize
from fitline.formula.transforms import INVERTIBLE_FUNCTIONS, find_target_inverse
from fitline.habits import suggest_equivalent

MAX_NESTING_DEPTH = 50
MAX_OPERATIONS_PER_TERM = 150  # Bounds the depth of a term's expression tree.
MAX_LAG = 100_000
FUNCTION_NAMES = tuple(name for name, operation in OPERATIONS.items() if operation.is_formula_function)
LAG_FUNCTIONS = ("lag", "lead", "diff")

_LAG_CALL_PREFIXES = tuple(f"{function_name}(" for function_name in LAG_FUNCTIONS)
_EPOCH_DATE = date(1970, 1, 1)
_MAX_DISPLAYED_TOKEN_LENGTH = 40
_MAX_LISTED_FUNCTIONS = 30


class Lag(NamedTuple):
    """The value of `argument` `period_count` periods earlier or, if `is_difference`, the change since that period.

    The count is negative for lead(), and zero for a target that is computed from its own row.
    """

    argument: Node
    period_count: int
    is_difference: bool


@lru_cache(maxsize=64)
def parse_formula(text: str) -> tuple[Node, Node | None]:
    """Return the target and the right-hand side, which is None if `text` contains only a target."""
    parser = _Parser(text)
    target = parser.parse_target()
    if not parser.accept_token("~"):
        hint = " (for several targets, use fl.fit_targets or `fitline fit-targets`)"
        parser.expect_token("end", f"`~`{hint}" if re.match(r"[^~]*\+.*~", text) else "`~`")
        return target, None
    right_side = parser.parse_right_side()
    parser.expect_token("end", "an operator such as `+`")
    return target, right_side


def split_targets(text: str) -> tuple[tuple[Node, ...], str]:
    """Parse the targets of a formula such as "a + log(b) ~ x", and return them with the text after the `~`."""
    parser = _Parser(text)
    targets = [parser.parse_target()]
    while parser.accept_token("+"):
        targets.append(parser.parse_target())
    tilde = parser.expect_token("~", "`+` or `~`")
    return tuple(targets), text[tilde.start + 1 :].strip()


def parse_equation(text: str) -> tuple[Node, Node]:
    """Return the left and right sides of an arithmetic equation. An omitted right side is zero."""
    parser = _Parser(text)
    left_side = parser.parse_expression()
    right_side = parser.parse_expression() if parser.accept_token("=") else make_constant_node(0)
    parser.expect_token("end", "the end of the expression")
    return left_side, right_side


@lru_cache(maxsize=256)
def parse_lag(name: str) -> Lag | None:
    """Parse a column name such as lag(x, 12). Return None unless it is a lag, lead, diff or computed target."""
    if name.startswith("I("):
        with suppress(FormulaError):
            expression = _Parser(name).parse_expression()
            if _name_computed_column(expression) == name and not _remove_identity_calls(expression).is_column:
                return Lag(expression, 0, is_difference=False)
    if not name.startswith(_LAG_CALL_PREFIXES):
        return None
    with suppress(FormulaError):
        parser = _Parser(name)
        function_token = parser.expect_token("name", "a function name")
        parser.expect_token("(", "`(`")
        lag, _ = parser.parse_lag_arguments(function_token.text)
        if parser.accept_token(")") and parser.accept_token("end"):
            return lag
    return None


def is_computed_column(name: str) -> bool:
    """Return whether `name` is that of a target such as I(a / b), which is computed from its own row."""
    lag = parse_lag(name)
    return lag is not None and lag.period_count == 0


def _remove_identity_calls(node: Node) -> Node:
    return _remove_identity_calls(node.args[0]) if node.op == "I" else node


def _name_computed_column(expression: Node) -> str:
    expression = _remove_identity_calls(expression)
    text = format_node(expression, as_source=True)
    return text if expression.op == "is" else f"I({text})"


def _is_multi_column(node: Node) -> bool:
    return is_categorical(node) or bool(get_operation(node).valid_sizes)


def _is_valid_power_base(node: Node) -> bool:
    if node.is_column:
        return True
    return node.op in FUNCTION_NAMES and not _is_multi_column(node) and not get_operation(node).is_indicator


class _Parser:
    """The parser state for one input string. Each `parse_*` method consumes the tokens of one grammar rule."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._tokens = tokenize(text)
        self._token_index = 0
        self._nesting_depth = 0
        self._operation_count = 0

    @property
    def _next_token(self) -> Token:
        return self._tokens[self._token_index]

    def accept_token(self, *kinds: str) -> Token | None:
        """Consume and return the next token if its kind is in `kinds`. The "end" token is never consumed."""
        token = self._next_token
        if token.kind not in kinds:
            return None
        if token.kind != "end":
            self._token_index += 1
        return token

    def expect_token(self, kind: str, expected_description: str) -> Token:
        """Consume and return the next token, or raise `FormulaError` if its kind is not `kind`."""
        return self._expect_any_token((kind,), expected_description)

    def _expect_any_token(self, kinds: tuple[str, ...], expected_description: str) -> Token:
        token = self.accept_token(*kinds)
        if token is None:
            self._raise_unexpected_token(expected_description)
        return token

    def _accept_keyword(self, *keywords: str) -> bool:
        """Consume `keyword=` if the next token is one of `keywords`, and return whether it was."""
        if self._next_token.text not in keywords or not self.accept_token("name"):
            return False
        self.expect_token("=", "`=`")
        return True

    def _make_error(self, message: str, token: Token) -> FormulaError:
        return FormulaError(format_error_at_token(message, self._text, token))

    def _raise_unexpected_token(self, expected_description: str) -> NoReturn:
        token = self._next_token
        previous_token = self._tokens[self._token_index - 1]
        if self._token_index > 0 and {token.kind, previous_token.kind} <= {"name", "number"}:
            message = f"Expected {expected_description} here. Is this part of one column's name?"
        elif token.kind in COMPARISONS:
            message = "A comparison must be inside I(), as in I(x > 10)."
        elif token.text == "`":
            message = "Unclosed backtick. Put a backtick on each side of the column name."
        elif token.kind == "end":
            message = f"Expected {expected_description}, but reached the end of the input."
        else:
            message = f"Expected {expected_description}, but found {token.text[:_MAX_DISPLAYED_TOKEN_LENGTH]!r}."
        raise self._make_error(message, token)

    def _parse_nested(self, parse_rule: Callable[[], Node]) -> Node:
        """Call `parse_rule` one nesting level deeper, enforcing `MAX_NESTING_DEPTH`."""
        self._nesting_depth += 1
        if self._nesting_depth > MAX_NESTING_DEPTH:
            message = f"The formula is nested more than {MAX_NESTING_DEPTH} levels deep. Simplify it."
            raise self._make_error(message, self._next_token)
        node = parse_rule()
        self._nesting_depth -= 1
        return node

    def _parse_parenthesized(self, parse_rule: Callable[[], Node]) -> Node:
        """Parse `parse_rule` and a closing parenthesis. The opening parenthesis is already consumed."""
        node = self._parse_nested(parse_rule)
        self.expect_token(")", "`)`")
        return node

    def _parse_separated(self, separators: tuple[str, ...], parse_rule: Callable[[], Node]) -> tuple[Node, ...]:
        nodes = [parse_rule()]
        while self.accept_token(*separators):
            nodes.append(parse_rule())
        return tuple(nodes)

    def parse_target(self) -> Node:
        first_token = self._next_token
        node = self._parse_atom()
        operations = [get_operation(descendant) for descendant in walk_postorder(node)]
        is_learned = any(operation.learn_values for operation in operations)
        if is_learned or _is_multi_column(node) or node.op == "offset" or not get_input_columns(node):
            message = "The target must be a column, or an expression of columns such as log(y) or I(a / b)."
            raise self._make_error(message, first_token)
        inverse = find_target_inverse(node)
        # A rescaled difference, such as a growth rate in percent, is predicted as written.
        if inverse and not (inverse.before.scale != 1 and node.op == "I" and parse_lag(get_input_columns(node)[0])):
            return node
        if node.op in INVERTIBLE_FUNCTIONS:
            return node._replace(args=(make_column_node(_name_computed_column(node.args[0])),))
        return make_column_node(_name_computed_column(node))

    def parse_right_side(self) -> Node:
        """Parse `terms | fixed effects | endogenous ~ instruments`. The last two sections are optional."""
        sections = [self._parse_terms()]
        while separator_token := self.accept_token("|"):
            section_tokens = takewhile(lambda token: token.kind != "|", self._tokens[self._token_index :])
            has_instruments = any(token.kind == "~" for token in section_tokens)
            section_op = "instrumented" if has_instruments else "absorbed"
            if sections[-1].op in (section_op, "instrumented"):
                message = "Write the sections in this order: y ~ x | fixed effects | endogenous ~ instruments."
                raise self._make_error(message, separator_token)
            if has_instruments:
                endogenous = self._parse_terms()
                self.expect_token("~", "`~`")
                instruments = self._parse_terms()
                sections.append(Node(section_op, (endogenous, instruments)))
            else:
                sections.append(Node(section_op, self._parse_separated(("+",), self._parse_fixed_effect)))
        return Node("parts", tuple(sections)) if len(sections) > 1 else sections[0]

    def _parse_fixed_effect(self) -> Node:
        return Node("by", self._parse_separated((":", "^"), self._parse_fixed_effect_column))

    def _parse_fixed_effect_column(self) -> Node:
        first_token = self._next_token
        node = self._parse_atom()
        if node.op == "C":
            node = node.args[0]
        if not node.is_column:
            raise self._make_error(
                "A fixed effect or grouping must be a column, or columns joined by `:`.", first_token
            )
        return node

    def _parse_terms(self) -> Node:
        summands: list[Node] = []
        sign_token = self.accept_token("+", "-")
        while sign_token or not summands:
            is_removed = False
            if sign_token:
                # `x + -1` is equivalent to `x - 1`.
                is_removed = sign_token.kind == "-" or self.accept_token("-") is not None
            summand = self._parse_crossing()
            summands.append(Node("without", (summand,)) if is_removed else summand)
            sign_token = self.accept_token("+", "-")
        if self._next_token.kind == "/":
            raise self._make_error("Arithmetic must be inside I(), as in I(a / b).", self._next_token)
        return Node("terms", tuple(summands))

    def _parse_crossing(self) -> Node:
        operands = self._parse_separated(("*",), self._parse_interaction)
        return operands[0] if len(operands) == 1 else Node("cross", operands)

    def _parse_interaction(self) -> Node:
        operands = self._parse_separated((":",), self._parse_factor)
        return operands[0] if len(operands) == 1 else Node("by", operands)

    def _parse_factor(self) -> Node:
        """Parse `.`, parenthesized terms or an atom, with an optional exponent."""
        self._operation_count = 0
        first_token = self._next_token
        if self.accept_token("."):
            return Node("others")
        node = self._parse_parenthesized(self._parse_group) if self.accept_token("(") else self._parse_atom()
        if node.is_constant and node.values[0] not in (0, 1):
            raise self._make_error(
                "A number other than 0 or 1 is not a valid term. "
                f"For a column with that name, write {quote_column_name(first_token.text)}; for arithmetic, use I().",
                first_token,
            )
        power_token = self.accept_token("^")
        if power_token is None:
            return node
        if node.op == "terms" and len(node.args) == 1:
            node = node.args[0]
        if not _is_valid_power_base(node):
            raise self._make_error(
                "Only one numeric column can be raised to a power. "
                "Write I((a + b)^2) for the square of a sum, or a*b (that is, a + b + a:b) for the interactions.",
                power_token,
            )
        return Node("^", (node, self._parse_exponent()))

    def _parse_group(self) -> Node:
        """Parse terms in parentheses, or a random term: its columns, and then its nested groupings, outermost first."""
        terms = self._parse_terms()
        if not self.accept_token("|"):
            return terms
        op = "independent" if self.accept_token("|") else "correlated"
        return Node(op, (terms, *self._parse_separated(("/",), self._parse_fixed_effect)))

    def _parse_exponent(self) -> Node:
        minus_token = self.accept_token("-")
        magnitude = self._convert_number_token(self.expect_token("number", "a numeric exponent"))
        return Node("negative", (magnitude,)) if minus_token else magnitude

    def _convert_number_token(self, token: Token) -> Node:
        value = float(token.text)
        if not math.isfinite(value):
            raise self._make_error("This number is too large for float64.", token)
        return make_constant_node(value)

    def _parse_atom(self) -> Node:
        """Parse a number, a column name or a function call."""
        token = self._expect_any_token(("name", "quoted", "number"), "a column name")
        if token.kind == "number":
            return self._convert_number_token(token)
        if token.kind == "name" and self.accept_token("("):
            return self._parse_parenthesized(lambda: self._parse_call_arguments(token))
        return make_column_node(token.text)

    def _parse_call_arguments(self, function_token: Token) -> Node:
        """Parse the arguments of a function call, and return the node for the call."""
        function_name = function_token.text
        if function_name in LAG_FUNCTIONS:
            _, column_name = self.parse_lag_arguments(function_name)
            return make_column_node(column_name)
        if function_name not in FUNCTION_NAMES:
            choices = format_name_list((*FUNCTION_NAMES, *LAG_FUNCTIONS), _MAX_LISTED_FUNCTIONS)
            suggestion = suggest_equivalent("function", function_name) or f"Choose from {choices}."
            raise self._make_error(f"No function `{function_name}`. {suggestion}", function_token)
        first_token = self._next_token
        argument = self.parse_expression()
        if function_name == "I" and argument.op == "is":
            return argument
        if function_name == "C":
            return self._parse_categorical_options(argument)
        if function_name == "missing" and not argument.is_column:
            raise self._make_error("The argument of missing() must be one column.", first_token)
        if not OPERATIONS[function_name].valid_sizes:
            return Node(function_name, (argument,))
        size = self._parse_size(function_name, argument)
        if function_name == "season":
            return Node("season", (argument,), values=(size, self._parse_period()))
        return Node(function_name, (argument,), values=(size,))

    def _parse_size(self, function_name: str, argument: Node) -> float:
        self.expect_token(",", f"a size, as in {function_name}({format_node(argument, as_source=True)}, 3)")
        self._accept_keyword("df", "degree")
        token = self.expect_token("number", "an integer")
        size = float(token.text)
        valid_sizes = OPERATIONS[function_name].valid_sizes
        if size not in valid_sizes:
            message = f"The size of {function_name}() must be an integer from {valid_sizes[0]} to {valid_sizes[-1]}."
            raise self._make_error(message, token)
        return size

    def parse_lag_arguments(self, function_name: str) -> tuple[Lag, str]:
        """Parse the arguments of lag() or diff(). Return the lag and its column name, the normalized call text."""
        first_token = self._next_token
        argument = self.parse_expression()
        has_learned_values = any(get_operation(node).learn_values for node in walk_postorder(argument))
        if not get_input_columns(argument) or has_learned_values:
            raise self._make_error(
                f"The argument of {function_name}() must be a column, or arithmetic on columns without learned "
                "parameters.",
                first_token,
            )
        arguments_text = format_node(argument, as_source=True)
        period_count = 1
        if self.accept_token(","):
            period_count = self._parse_period_count()
            arguments_text += f", {period_count}"
        lag = Lag(argument, -period_count if function_name == "lead" else period_count, function_name == "diff")
        return lag, f"{function_name}({arguments_text})"

    def _parse_period_count(self) -> int:
        token = self.expect_token("number", "a positive number of periods")
        period_count = float(token.text)
        if not (period_count.is_integer() and 1 <= period_count <= MAX_LAG):
            raise self._make_error(f"The number of periods must be an integer from 1 to {MAX_LAG:,}.", token)
        return int(period_count)

    def _parse_period(self) -> float:
        """Parse the optional `period` argument of season()."""
        if not self.accept_token(","):
            return seasons.UNSPECIFIED_PERIOD
        self._accept_keyword("period")
        token = self._expect_any_token(("number", "string"), "a period, as in period=24")
        if token.kind == "number":
            period = self._convert_number_token(token).values[0]
            if period > 0:
                return period
        elif token.text in seasons.NAMED_PERIOD_DAYS:
            return seasons.NAMED_PERIOD_DAYS[token.text]
        raise self._make_error('`period` must be a positive number, "year", "week" or "day".', token)

    def _parse_categorical_options(self, argument: Node) -> Node:
        """Parse the optional `levels` or `ref` argument of C(), and return the node for the call."""
        if not self.accept_token(","):
            return Node("C", (argument,))
        if self._next_token.text == "levels":
            return Node("C", (argument, *self._parse_levels()))
        if not self._accept_keyword("ref"):
            self._raise_unexpected_token('ref="level"')
        return Node("C", (argument,), name=self._parse_level("a quoted level"))

    def _parse_level(self, expected_description: str) -> str:
        if self.accept_token("-"):
            return "-" + self.expect_token("number", "a number").text
        return self._expect_any_token(("string", "number"), expected_description).text

    def _parse_levels(self) -> list[Node]:
        for kind in ("name", "=", "["):
            self.expect_token(kind, 'a list, as in levels=["low", "high"]')
        levels = []
        while not self.accept_token("]"):
            levels.append(Node("level", name=self._parse_level("a quoted level or `]`")))
            self.accept_token(",")
        return levels

    def parse_expression(self) -> Node:
        """Parse an arithmetic expression with at most one top-level comparison."""
        left = self._parse_sum()
        operator_token = self.accept_token(*COMPARISONS)
        if operator_token is None:
            return left
        string_token = self.accept_token("string")
        if string_token is None:
            return Node(operator_token.kind, (left, self._parse_sum()))
        return self._make_string_comparison(left, operator_token.kind, string_token)

    def _make_string_comparison(self, left: Node, operator: str, string_token: Token) -> Node:
        """Return a comparison with a date if the string is an ISO 8601 date, and with a level otherwise."""
        with suppress(ValueError):
            epoch_days = (date.fromisoformat(string_token.text) - _EPOCH_DATE).days
            date_node = Node("date", name=string_token.text, values=(float(epoch_days),))
            return Node(operator, (left, date_node))
        if operator not in ("==", "!=") or not left.is_column:
            message = 'Compare a column with a level using == or !=, or with a date such as "2024-01-31".'
            raise self._make_error(message, string_token)
        level_indicator = Node("is", (left,), string_token.text)
        if operator == "==":
            return level_indicator
        return Node("-", (make_constant_node(1), level_indicator))

    def _parse_sum(self) -> Node:
        return self._parse_left_associative(("+", "-"), self._parse_product)

    def _parse_product(self) -> Node:
        return self._parse_left_associative(("*", "/"), self._parse_unary)

    def _parse_left_associative(self, operators: tuple[str, ...], parse_operand: Callable[[], Node]) -> Node:
        node = parse_operand()
        while operator_token := self.accept_token(*operators):
            self._operation_count += 1
            if self._operation_count > MAX_OPERATIONS_PER_TERM:
                message = f"A term has more than {MAX_OPERATIONS_PER_TERM} operations. Precompute it as a column."
                raise self._make_error(message, operator_token)
            node = Node(operator_token.kind, (node, parse_operand()))
        return node

    def _parse_unary(self) -> Node:
        """Parse a negation, or a parenthesized expression or atom with an optional exponent."""
        if self.accept_token("-"):
            return Node("negative", (self._parse_nested(self._parse_unary),))
        first_token = self._next_token
        node = self._parse_parenthesized(self.parse_expression) if self.accept_token("(") else self._parse_atom()
        if _is_multi_column(node):
            message = f"{node.op}() expands to multiple columns, so it cannot be used in a function or in arithmetic."
            raise self._make_error(message, first_token)
        if self.accept_token("^"):
            return Node("^", (node, self._parse_nested(self._parse_unary)))
        return node
