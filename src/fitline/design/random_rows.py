"""The random effects of the rows of a batch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fitline.arrays import Floats, Ints
from fitline.data.batch import Batch
from fitline.data.groups import find_key_indices
from fitline.design.design import Design
from fitline.design.design_batch import encode_features
from fitline.design.design_matrix import DesignMatrix
from fitline.design.design_spec import DesignSpec
from fitline.design.random_effects import RandomColumns, RandomFactor, build_term_design


def build_term_spec(design: Design, columns: RandomColumns) -> DesignSpec:
    """Build the encoding of one random term."""
    return DesignSpec(build_term_design(design, columns.term), columns.level_counts)


def list_column_names(design: Design, terms: Sequence[RandomColumns]) -> list[str]:
    """List the names of a factor's random columns."""
    return [
        name
        for columns in terms
        for name in build_term_spec(design, columns).column_names[0 if columns.term.has_intercept else 1 :]
    ]


def evaluate_random_columns(design: Design, terms: Sequence[RandomColumns], batch: Batch) -> Floats:
    """Evaluate a factor's standardized columns on a prepared batch, shape (k, row_count)."""
    blocks = []
    for columns in terms:
        linear_map = columns.standardizing_map
        if columns.term.terms:
            spec = build_term_spec(design, columns)
            blocks.append(
                DesignMatrix(encode_features(spec.design, batch), spec, linear_map.origin).apply_map(linear_map)
            )
        else:
            blocks.append(np.full((1, batch.row_count), linear_map.components.item()))
    return np.vstack(blocks) if len(blocks) > 1 else blocks[0]


@dataclass(frozen=True)
class RandomRows:
    """One factor's level of each row, which is −1 if it was not seen in training, and its standardized columns."""

    factor: RandomFactor
    codes: Ints
    columns: Floats

    @staticmethod
    def from_batch(design: Design, factor: RandomFactor, batch: Batch) -> "RandomRows":
        """Look up the levels of a prepared batch."""
        codes = find_key_indices(factor.keys, batch, design.schemas)
        return RandomRows(factor, codes, evaluate_random_columns(design, factor.terms, batch))

    def _take_levels(self, values: Floats, unseen_value: Floats | float) -> Floats:
        return np.where(self.codes >= 0, values.take(self.codes, axis=-1), unseen_value)

    def compute_effects(self) -> Floats:
        """Compute each row's predicted random effect, which is zero for an unseen level."""
        effects: Floats = np.einsum("an,an->n", self.columns, self._take_levels(self.factor.modes, 0.0))
        return effects

    def compute_variances(self) -> Floats:
        """Compute the variance of that prediction's error, given the fixed coefficients."""
        covariances = self._take_levels(self.factor.mode_covariances, self.factor.covariance[:, :, None])
        variances: Floats = np.einsum("an,abn,bn->n", self.columns, covariances, self.columns).clip(0)
        return variances

    def compute_sensitivities(self) -> Floats:
        """Compute the decrease of that prediction per unit of each orthonormal coordinate, shape (p, row_count)."""
        sensitivities: Floats = np.einsum("an,apn->pn", self.columns, self._take_levels(self.factor.sensitivities, 0.0))
        return sensitivities
