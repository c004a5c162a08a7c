"""Formula tokenization, and error messages that show a token's position in the formula."""

import re
from typing import NamedTuple

from fitline.errors import FormulaError, printable
from fitline.formula.expression import IDENTIFIER_PATTERN

MAX_FORMULA_LENGTH = 200_000
_CONTEXT_LENGTH = 40  # Characters shown on each side of the token in an error message.
_MAX_UNDERLINE_LENGTH = 60

_TOKEN_REGEX = re.compile(
    rf"""\s*(?:
        (?P<quoted>`(?:[^`]|``)+`)
        |(?P<string>"(?:[^"]|"")*"|'(?:[^']|'')*')
        |(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)
        |(?P<name>{IDENTIFIER_PATTERN})
        |(?P<symbol>\*\*|[<>=!]=|[-+*/^:~(),=.<>|\[\]])
        |(?P<unknown>\S)
    )""",
    re.VERBOSE,
)


class Token(NamedTuple):
    """A token at the character offsets `start` to `end` (exclusive).

    Attributes:
        kind: "name", "quoted" (a name in backticks), "string", "number", "unknown", "end", or the symbol itself.
            `**` has the kind "^".
        text: The source text, with enclosing quotes removed and doubled quotes unescaped.
    """

    kind: str
    text: str
    start: int
    end: int


def tokenize(text: str) -> list[Token]:
    """Return the tokens of `text`, followed by a token of kind "end"."""
    if len(text) > MAX_FORMULA_LENGTH:
        raise FormulaError(
            f"The formula has {len(text):,} characters; the limit is {MAX_FORMULA_LENGTH:,}. "
            "Use `.` to include all other columns."
        )
    text = text.rstrip()
    end_token = Token("end", "", len(text), len(text) + 1)
    return [*map(_make_token, _TOKEN_REGEX.finditer(text)), end_token]


def _make_token(match: re.Match[str]) -> Token:
    group_name = str(match.lastgroup)
    text = match[group_name]
    if group_name in ("quoted", "string"):
        quote_character = text[0]
        text = text[1:-1].replace(quote_character * 2, quote_character)
    kind = text.replace("**", "^") if group_name == "symbol" else group_name
    return Token(kind, text, *match.span(group_name))


def format_error_at_token(message: str, text: str, token: Token) -> str:
    """Return `message`, followed by an excerpt of the formula `text` with `token` underlined by carets."""
    excerpt_start = max(0, token.start - _CONTEXT_LENGTH)
    prefix = _sanitize_excerpt(text[excerpt_start : token.start])
    if excerpt_start > 0:
        prefix = "…" + prefix
    token_text = _sanitize_excerpt(text[token.start : token.end][:_MAX_UNDERLINE_LENGTH])
    suffix = _sanitize_excerpt(text[token.end : token.end + _CONTEXT_LENGTH])
    underline = " " * len(prefix) + "^" * max(1, len(token_text))
    return f"{message}\n    {prefix}{token_text}{suffix}\n    {underline}"


def _sanitize_excerpt(excerpt: str) -> str:
    """Replace each whitespace character with a space, and escape control characters."""
    return printable(re.sub(r"\s", " ", excerpt))
