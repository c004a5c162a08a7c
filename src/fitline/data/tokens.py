"""Lookup tables and regular expressions for null tokens, currencies, units, status flags and date formats."""

# Lowercase text that represents a missing value in a numeric, Boolean or date column.
NULL_TOKENS = frozenset(
    [
        *("", "na", "n/a", "n.a.", "nan", "null", "none", "missing", "<na>", "\\n", "nat", "?", ":", ".", "..", "..."),
        *("…", "-", "--", "---", "–", "—", "－", "(na)", "(d)", "(x)", "[x]", "[z]"),
        *(": c", ": z", ": u", ": n", ": d", ": b", "#n/a", "#na", "#div/0!", "#value!", "#null!", "#name?", "#num!"),
        *("#ref!", "#spill!", "#calc!"),
        *("*" * length for length in range(1, 25)),  # a footnote marker, or a number that overflowed its field
    ]
)
CURRENCY_PATTERN = r"(?:[A-Z]{0,2}\p{Sc}|USD|EUR|GBP|CHF|JPY|CAD|AUD|INR|kr\.?|zł|Kč)"
CURRENCY_ALIASES = {"USD": "$", "US$": "$", "EUR": "€", "GBP": "£", "JPY": "¥", "￥": "¥", "INR": "₹", "kr.": "kr"}

# One time zone for each common daylight saving rule: the candidates for a column that has two UTC offsets.
DAYLIGHT_SAVING_ZONES = (
    *("Europe/London", "Europe/Berlin", "Europe/Athens", "America/New_York", "America/Chicago", "America/Denver"),
    *("America/Los_Angeles", "America/Anchorage", "America/Halifax", "America/St_Johns", "America/Mexico_City"),
    *("America/Santiago", "America/Sao_Paulo", "Australia/Sydney", "Australia/Adelaide", "Pacific/Auckland"),
    *("Asia/Jerusalem", "Africa/Cairo"),
)

# The power of ten that each magnitude suffix represents.
MAGNITUDE_EXPONENTS = {
    "k": 3,
    "K": 3,
    "M": 6,
    "m": 6,
    "mn": 6,
    "B": 9,
    "bn": 9,
    "thousand": 3,
    "million": 6,
    "billion": 9,
}
FULL_WIDTH_TO_ASCII = dict(zip("０１２３４５６７８９．，－＋％／：", "0123456789.,-+%/:", strict=True))

# A statistical agency's status flag (break, estimate, provisional, ...) or a footnote marker that follows a number.
STATUS_FLAG_PATTERN = r"(?:\s+[bcdefnprsu]{1,3}|\s*\([a-z]{1,2}\)|\s*\[\w{1,2}\]|\s*[*†‡§¹²³⁴⁵⁶⁷⁸⁹]+)"

_SI_UNIT_PATTERN = r"[nµμumcdhkMG]?(?:m|g|l|L|s|W|Wh|J|N|Pa|V|A|Hz|bar|mol|cal|B|Ω|t)|[pnµμum]M"
_OTHER_UNIT_PATTERN = (
    r"°\s?[CF]?|℃|K|(?i:deg(?:ree)?s?\s?[CF]?|lbs?|oz|ft|in|mi|yd|sq\.? ?ft|ha|acres?|mph|kph|kt|mpg|hp|psi|ppm|ppb|rpm"
    r"|bpm|db|cc|gal|mmhg|secs?|seconds?|mins?|minutes?|h|hrs?|hours?|d|days?|weeks?|months?|yrs?|years?|met(?:er|re)s?)"
)
_SINGLE_UNIT_PATTERN = rf"(?:{_SI_UNIT_PATTERN}|{_OTHER_UNIT_PATTERN})(?:\^?-?[123]|[²³])?"
UNIT_PATTERN = rf"{_SINGLE_UNIT_PATTERN}(?:\s?[/·*]\s?{_SINGLE_UNIT_PATTERN})*"

_FIRST_MONTH_BY_QUARTER = {"1": "01", "2": "04", "3": "07", "4": "10"}
# Date formats that `strptime` cannot parse. Each maps regular expressions to replacements that give an ISO 8601 date.
DATE_REWRITE_RULES = {
    "%Y%m%d": {r"^(\d{4})(\d\d)(\d\d)(?:\.0)?$": "${1}-${2}-${3}"},
    "%Y%m": {r"^(\d{4})(\d\d)(?:\.0)?$": "${1}-${2}-01"},
    "%YM%m": {r"^(\d{4})[- ]?M(\d\d?)$": "${1}-${2}-01"},
    "quarter": {
        pattern.replace("#", quarter): f"${{1}}-{month}-01"
        for quarter, month in _FIRST_MONTH_BY_QUARTER.items()
        for pattern in (r"^(\d{4})[-:/ ]?[Qq]#$", r"^[Qq]#[-/ ]?(\d{4})$")
    },
}
COMPACT_DATE_FORMATS = ("%Y%m%d", "%Y%m")
