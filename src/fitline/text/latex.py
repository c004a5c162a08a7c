"""The math-mode commands for characters that LaTeX cannot typeset from UTF-8 input without a package."""

_LOWERCASE_GREEK = (
    "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi pi rho varsigma sigma tau upsilon "
    "varphi chi psi omega"
)
_UPPERCASE_GREEK = "Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"
_SYMBOLS = "geq leq neq approx infty partial sum in equiv sim cdot surd propto"

LATEX_MATH_COMMANDS = {
    **{
        character: f"\\{name}"
        for characters, names in (
            ("αβγδεζηθικλμνξπρςστυφχψω", _LOWERCASE_GREEK),
            ("ΓΔΘΛΞΠΣΥΦΨΩ", _UPPERCASE_GREEK),
            ("≥≤≠≈∞∂∑∈≡∼⋅√∝", _SYMBOLS),
        )
        for character, name in zip(characters, names.split(), strict=True)
    },
    **{greek: rf"\mathrm{{{latin}}}" for greek, latin in zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧο", "ABEZHIKMNOPTXo", strict=True)},
    **{character: f"_{digit}" for digit, character in enumerate("₀₁₂₃₄₅₆₇₈₉")},
    **{character: f"^{text}" for character, text in zip("⁰⁴⁵⁶⁷⁸⁹⁺⁻", "0456789+-", strict=True)},
    "∆": r"\Delta",
    "−": "-",
}
