"""The result of a check. A warning or failure requires both statistical significance and a large effect size."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from fitline.arrays import Floats

MIN_ROW_COUNT = 8  # For a test of the residuals' distribution or autocorrelation.
_INCONCLUSIVE_P_VALUE = 0.25

Verdict = Literal["ok", "warn", "fail", "skipped"]
VERDICTS_BY_SEVERITY = ("ok", "skipped", "warn", "fail")


@dataclass(frozen=True)
class Finding:
    """A verdict with its test result.

    Attributes:
        details: The check's own typed result, from which its text is generated. None if the check was skipped.
        test_name: The name of the test that gave `statistic`, if it is not the check's usual one.
        secondary_test: The name and p-value of another test, if that one determined the verdict.
    """

    verdict: Verdict
    statistic: float = math.nan
    p_value: float = math.nan
    effect_size: float = math.nan
    details: object = None
    skip_reason: str = ""
    test_name: str = ""
    secondary_test: tuple[str, float] | None = None

    def add_secondary_test(self, name: str, other: "Finding | None") -> "Finding":
        """Adopt the verdict of another test if only it finds a violation. The statistic and p-value stay."""
        if other is None or self.verdict in ("warn", "fail") or other.verdict not in ("warn", "fail"):
            return self
        return replace(
            other,
            statistic=self.statistic,
            p_value=self.p_value,
            test_name=self.test_name,
            secondary_test=(name, other.p_value),
        )


def select_worst(*findings: Finding) -> Finding:
    """Return the first of the findings with the most severe verdict."""
    return max(findings, key=lambda finding: VERDICTS_BY_SEVERITY.index(finding.verdict))


def create_skipped_finding(reason: str) -> Finding:
    """Create the finding of a check that cannot run."""
    return Finding("skipped", skip_reason=reason)


@dataclass(frozen=True)
class Thresholds:
    """A check's significance level, and the minimum effect sizes of a warning and of a failure."""

    significance_level: float
    warn_effect_size: float
    fail_effect_size: float

    def get_verdict(self, p_value: float, effect_size: float) -> Verdict:
        """Classify a test result.

        A failure requires a p-value below a tenth of the significance level. A large effect that is suggestive but not
        significant is inconclusive, and gives "skipped" rather than "ok".
        """
        is_large = effect_size >= self.fail_effect_size
        if p_value < self.significance_level and effect_size >= self.warn_effect_size:
            return "fail" if is_large and p_value < self.significance_level / 10 else "warn"
        return "skipped" if is_large and p_value < _INCONCLUSIVE_P_VALUE else "ok"


def partial_out(gram: Floats, column_count: int, min_eigenvalue: float = 1e-11) -> tuple[Floats, int]:
    """Regress out the first `column_count` columns of a Gram matrix.

    Returns:
        The residual Gram matrix of the other columns (the Schur complement), and the rank of the first columns: the
        number of eigenvalues above `min_eigenvalue` after scaling to a unit diagonal.
    """
    diagonal = gram.diagonal()[:column_count]
    scales = np.where(diagonal > 0, diagonal, np.inf) ** -0.5
    eigenvalues, eigenvectors = np.linalg.eigh(gram[:column_count, :column_count] * scales * scales[:, None])
    is_nonzero = eigenvalues > min_eigenvalue
    cross_products = gram[column_count:, :column_count] * scales
    projections = cross_products @ eigenvectors[:, is_nonzero] / np.sqrt(eigenvalues[is_nonzero])
    return gram[column_count:, column_count:] - projections @ projections.T, int(is_nonzero.sum())
