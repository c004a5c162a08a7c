"""Two-stage least squares (2SLS), for endogenous features: those that are correlated with the error term.

A joint least-squares fit on the features and the instruments expresses every column in one orthonormal basis. Both
stages and all their tests are then projections in that basis, with no further pass over the rows.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from fitline.arrays import EPSILON, Floats, Mask, compute_norms, divide_or_nan
from fitline.design.design import Design, expand_terms
from fitline.design.design_spec import DesignSpec, build_design_spec
from fitline.design.fitted_rows import FittedRows
from fitline.errors import FitlineError, FormulaError, Unavailable, format_count, format_name_list
from fitline.estimators.base import Estimator, EstimatorResult, RegressionProblem, TrainingSummary
from fitline.estimators.capabilities import AuxiliaryTest, EstimatingEquations, Instrumentation
from fitline.estimators.least_squares import build_normal_equations
from fitline.formula.expression import walk_postorder
from fitline.formula.operations import get_operation
from fitline.formula.terms import format_term
from fitline.linalg import extended
from fitline.linalg.solution import Basis, LinearMap, Solution

_RANK_TOLERANCE = 1e-7  # relative to a column's norm


@dataclass(frozen=True)
class TwoStageLeastSquares(Estimator):
    """Minimizes ‖P·(y − Xβ)‖², where P projects onto the instruments and the exogenous features (Theil, 1953).

    Attributes:
        joint_estimator: Regresses the target on the features and the instruments together.
    """

    joint_estimator: Estimator

    @property
    def label(self) -> str:
        return "2SLS"

    def describe_result(self, result: EstimatorResult) -> Iterator[str]:
        formula = result.design_spec.design.formula
        endogenous = format_name_list(map(format_term, formula.endogenous))
        instruments = format_name_list(map(format_term, formula.instruments))
        yield f"Two-stage least squares, with {endogenous} instrumented by {instruments}."

    def get_update_obstacle(self) -> Unavailable | None:
        return Unavailable("it was fitted with instruments")

    def fit(self, problem: RegressionProblem) -> EstimatorResult:
        joint_result = self.joint_estimator.fit(replace(problem, design=_append_instruments(problem.design)))
        space = _JointSpace(joint_result)
        design_spec = _build_structural_spec(joint_result.design_spec, problem.design)
        column_count = len(design_spec.column_keys)
        is_estimated = joint_result.solution.is_estimated[:column_count]
        is_endogenous = _find_endogenous_columns(design_spec)
        endogenous_indices = np.flatnonzero(is_estimated & is_endogenous)
        features = space.columns[:, :column_count]

        # First stage: project the features onto the exogenous features and the excluded instruments.
        exogenous_basis = _orthonormalize_columns(features[:, is_estimated & ~is_endogenous])
        excluded_basis = _compute_complement_basis(exogenous_basis, space.columns[:, column_count:])
        instrument_basis = np.hstack([exogenous_basis, excluded_basis])
        fitted_features = instrument_basis @ (instrument_basis.T @ features[:, is_estimated])
        fitted_endogenous = fitted_features[:, is_endogenous[is_estimated]]
        _validate_rank_condition(exogenous_basis, fitted_endogenous, features[:, endogenous_indices])

        # Second stage: regress the target on the fitted features.
        fitted_basis, triangular_factor = (factor.astype(np.float64) for factor in np.linalg.qr(fitted_features))
        inverse_factor = np.zeros((column_count, is_estimated.sum()))
        inverse_factor[is_estimated] = np.linalg.inv(triangular_factor)
        centered_coef = inverse_factor @ fitted_basis.T @ space.target
        residual = space.target - features @ centered_coef
        solution = space.build_solution(centered_coef, inverse_factor, is_estimated, residual)

        loadings = _compute_instrument_loadings(joint_result, space, excluded_basis, column_count)
        auxiliary_tests = []
        for index in endogenous_indices:
            name = design_spec.column_names[index]
            test = space.build_first_stage_test(name, exogenous_basis, excluded_basis, features[:, index])
            auxiliary_tests.append(replace(test, coefficient_loadings=loadings))
        auxiliary_tests.append(space.build_wu_hausman_test(features[:, is_estimated], fitted_endogenous))
        surplus_basis = _compute_complement_basis(fitted_basis, excluded_basis)
        hansen_equations = space.build_target_equations(np.hstack([fitted_basis, surplus_basis]), residual)
        auxiliary_tests.append(AuxiliaryTest("hansen_j", "", hansen_equations, surplus_basis.T @ residual))
        if len(endogenous_indices) == 1:
            column = features[:, endogenous_indices[0]]
            shifted = residual - column * solution.residual_norm / compute_norms(column)
            for test_name, outcome in (("reduced_form", residual), ("shifted_reduced_form", shifted)):
                unexplained = outcome - instrument_basis @ (instrument_basis.T @ outcome)
                equations = space.build_target_equations(instrument_basis, unexplained)
                auxiliary_tests.append(AuxiliaryTest(test_name, name, equations, excluded_basis.T @ outcome))
        summary = _build_structural_summary(joint_result.training_summary, problem.design, column_count)
        overidentification_df = excluded_basis.shape[1] - len(endogenous_indices)
        sargan_statistic = math.nan
        if overidentification_df:
            norm_ratio = divide_or_nan(compute_norms(instrument_basis.T @ residual), solution.residual_norm)
            sargan_statistic = summary.row_count * float(norm_ratio) ** 2
        cragg_donald_statistic = math.nan
        if len(endogenous_indices) > 1:
            first_stage_df = summary.row_count - solution.df_model - overidentification_df
            endogenous_basis = _compute_complement_basis(exogenous_basis, features[:, endogenous_indices])
            cragg_donald_statistic = _compute_cragg_donald(endogenous_basis, excluded_basis, first_stage_df)
        return EstimatorResult(
            design_spec,
            solution,
            summary,
            space.build_target_equations(fitted_basis, residual),
            instrumentation=Instrumentation(sargan_statistic, overidentification_df, cragg_donald_statistic),
            auxiliary_tests=tuple(auxiliary_tests),
        )


def _compute_instrument_loadings(
    joint_result: EstimatorResult, space: "_JointSpace", excluded_basis: Floats, column_count: int
) -> dict[str, Floats]:
    """Express each instrument column's first-stage coefficient in the coefficients of `excluded_basis`."""
    indices = column_count + np.flatnonzero(joint_result.solution.is_estimated[column_count:])
    if len(indices) != excluded_basis.shape[1]:
        return {}
    loadings = np.linalg.inv(excluded_basis.T @ space.columns[:, indices]).astype(np.float64)
    return {joint_result.design_spec.column_names[index]: row for index, row in zip(indices, loadings, strict=True)}


def _compute_cragg_donald(endogenous_basis: Floats, excluded_basis: Floats, residual_df: float) -> float:
    """Compute the first-stage F of the combination of endogenous columns that the instruments explain least."""
    min_correlation = np.linalg.svd(excluded_basis.T @ endogenous_basis, compute_uv=False).min()
    r2 = min(float(min_correlation) ** 2, 1 - EPSILON)
    return r2 / (1 - r2) * residual_df / int(excluded_basis.shape[1])


def _append_instruments(design: Design) -> Design:
    """Return the design of the joint fit, in which the instruments follow the terms of `design`."""
    formula = replace(design.formula, terms=design.formula.terms + design.formula.instruments)
    for term in formula.instruments:
        if any(get_operation(node).learn_values for factor in term for node in walk_postorder(factor)):
            raise FormulaError(
                f"The instrument `{format_term(term)}` cannot have knots or a range learned from the data. "
                "Use poly() instead."
            )
    term_count = len(design.formula.terms)
    instrument_components = (
        component for component in expand_terms(formula.terms) if component.term_index >= term_count
    )
    return replace(design, formula=formula, components=(*design.components, *instrument_components))


def _find_endogenous_columns(design_spec: DesignSpec) -> Mask:
    """Return a mask of shape (column_count,). The intercept, whose component index is negative, is exogenous."""
    design = design_spec.design
    formula = design.formula
    return np.array(
        [
            component_index >= 0 and formula.terms[design.components[component_index].term_index] in formula.endogenous
            for component_index, _ in design_spec.column_keys
        ]
    )


def _drop_instrument_columns(values: Floats, column_count: int) -> Floats:
    """Drop the instruments from the last axis, which holds the features, the instruments and the target.

    `column_count` is that of the structural design matrix, including the intercept.
    """
    return values[..., [*range(column_count - 1), -1]]


def _build_structural_spec(joint_spec: DesignSpec, design: Design) -> DesignSpec:
    """Restrict `joint_spec` to the terms of `design`."""
    design_spec = build_design_spec(design, joint_spec.level_counts)
    fixed_effects = joint_spec.fixed_effects
    if fixed_effects is None:
        return design_spec
    factors = tuple(
        replace(factor, level_effects=_drop_instrument_columns(factor.level_effects, len(design_spec.column_keys)))
        for factor in fixed_effects.factors
    )
    return replace(design_spec, fixed_effects=replace(fixed_effects, factors=factors))


def _build_structural_summary(joint_summary: TrainingSummary, design: Design, column_count: int) -> TrainingSummary:
    """Restrict `joint_summary` to the columns of `design`."""
    row_summary = joint_summary.row_summary
    ranges = {name: value_range for name, value_range in row_summary.ranges.items() if name in design.numeric_inputs}
    return replace(
        joint_summary,
        means=_drop_instrument_columns(joint_summary.means, column_count),
        standard_deviations=_drop_instrument_columns(joint_summary.standard_deviations, column_count),
        row_summary=replace(row_summary, ranges=ranges),
    )


def _orthonormalize_columns(columns: Floats) -> Floats:
    return np.linalg.qr(columns)[0].astype(np.float64)


def _compute_complement_basis(basis: Floats, columns: Floats, reference_columns: Floats | None = None) -> Floats:
    """Compute an orthonormal basis of the part of `columns` that is orthogonal to the orthonormal `basis`.

    The rank tolerance is relative to the norms of `reference_columns`, which defaults to `columns`.

    Returns:
        Shape (joint_rank, complement_rank).
    """
    norms = compute_norms(columns if reference_columns is None else reference_columns, axis=0)
    normalized = np.nan_to_num(divide_or_nan(columns, norms))
    left_vectors, singular_values, _ = np.linalg.svd(normalized - basis @ (basis.T @ normalized), full_matrices=False)
    return left_vectors[:, singular_values > _RANK_TOLERANCE].astype(np.float64)


def _validate_rank_condition(exogenous_basis: Floats, fitted_endogenous: Floats, endogenous: Floats) -> None:
    """Raise an error unless the excluded instruments identify the coefficient of every endogenous column."""
    endogenous_count = endogenous.shape[1]
    rank = _compute_complement_basis(exogenous_basis, fitted_endogenous, endogenous).shape[1]
    if rank < max(1, endogenous_count):
        raise FitlineError(
            f"There are too few instruments: the model has {format_count(endogenous_count, 'endogenous column')}, "
            f"and the instruments identify {rank}. Add an instrument that is not collinear with the other terms."
        )


class _JointSpace:
    """The column space of the joint fit. All vectors and bases here are in its orthonormal coordinates.

    Attributes:
        columns: The joint design matrix, centered if there is an intercept, shape (joint_rank, joint_column_count).
        target: The projection of the target onto the space, shape (joint_rank,).
    """

    def __init__(self, joint_result: EstimatorResult) -> None:
        solution = joint_result.solution
        assert joint_result.estimating_equations
        assert solution.basis
        self._solution = solution
        self._basis = solution.basis
        self._summary = joint_result.training_summary
        self._design_spec = joint_result.estimating_equations.design_spec
        self._has_intercept = joint_result.design_spec.design.formula.has_intercept
        self.columns = solution.compute_gram_factor(center=self._has_intercept)
        self.target = self.columns[:, 1:] @ solution.coef[1:]
        self._absorbed_df = solution.df_model - len(self.columns)

    def build_solution(
        self, centered_coef: Floats, inverse_factor: Floats, is_estimated: Mask, residual: Floats
    ) -> Solution:
        """Build the solution of the structural model.

        Args:
            centered_coef: The coefficients of the centered columns, shape (column_count,).
            inverse_factor: The inverse triangular factor of the fitted features, shape (column_count, rank).
            residual: The part of the structural residuals that lies in this space, shape (joint_rank,).
        """
        column_count = len(is_estimated)
        alias_count = int((~is_estimated[1:]).sum())
        means = self._summary.means if self._has_intercept else np.zeros(len(self._summary.means))
        origin = np.r_[0.0, means[: column_count - 1]]
        alias_map = self._basis.alias_map
        basis = Basis(
            LinearMap(origin, inverse_factor[None]),
            LinearMap(alias_map.origin[:column_count], alias_map.components[:, :column_count, :alias_count]),
            self._basis.alias_tolerance[:alias_count],
            self._basis.alias_effects[:alias_count],
        )
        linear_predictor = LinearMap(origin, centered_coef[None, :, None])
        return Solution(
            linear_predictor=linear_predictor,
            target_offset=float(means[-1]),
            coef=np.r_[linear_predictor.uncentered_matrix[0, 0] + means[-1], centered_coef[1:]],
            is_estimated=is_estimated,
            residual_norm=math.hypot(self._solution.residual_norm, compute_norms(residual)),
            df_model=float(is_estimated.sum() + self._absorbed_df),
            basis=basis,
        )

    def build_target_equations(self, regressor_basis: Floats, residual: Floats) -> EstimatingEquations:
        """Build the equations of a regression of the target, whose residuals are the joint fit's plus `residual`."""
        return self._build_equations(regressor_basis, self._solution.apply_step(-residual))

    def build_first_stage_test(
        self, column_name: str, exogenous_basis: Floats, excluded_basis: Floats, column: Floats
    ) -> AuxiliaryTest:
        """Build the test of the excluded instruments in the regression of the endogenous `column`."""
        regressor_basis = np.hstack([exogenous_basis, excluded_basis])
        residual = column - regressor_basis @ (regressor_basis.T @ column)
        # `column` lies in this space, so `residual` is its entire residual.
        solution = replace(self._solution.apply_step(-residual), residual_norm=float(compute_norms(residual)))
        equations = self._build_equations(regressor_basis, solution)
        scaled_residual_map = self._build_row_map(residual[:, None] / (equations.scale or 1.0))
        equations = replace(equations, compute_psi=partial(_compute_first_stage_psi, scaled_residual_map))
        return AuxiliaryTest("first_stage", column_name, equations, excluded_basis.T @ column)

    def build_wu_hausman_test(self, features: Floats, fitted_endogenous: Floats) -> AuxiliaryTest:
        """Build the endogeneity test: whether the first-stage fits explain the target beyond the `features`."""
        feature_basis = _orthonormalize_columns(features)
        tested_basis = _compute_complement_basis(feature_basis, fitted_endogenous)
        regressor_basis = np.hstack([feature_basis, tested_basis])
        residual = self.target - regressor_basis @ (regressor_basis.T @ self.target)
        equations = self.build_target_equations(regressor_basis, residual)
        return AuxiliaryTest("wu_hausman", "", equations, tested_basis.T @ self.target)

    def _build_row_map(self, directions: Floats) -> LinearMap:
        """Build the map from a design matrix row to its coordinates along `directions`, shape (joint_rank, count)."""
        orthonormal_map = self._basis.orthonormal_map
        if orthonormal_map.is_extended:
            components = extended.multiply_transposed(orthonormal_map.components, directions.T[None])
        else:
            components = orthonormal_map.components @ directions
        return replace(orthonormal_map, components=components)

    def _build_equations(self, regressor_basis: Floats, solution: Solution) -> EstimatingEquations:
        """Build the normal equations of `solution` for the orthonormal `regressor_basis`, shape (joint_rank, rank)."""
        basis = replace(
            self._basis,
            orthonormal_map=self._build_row_map(regressor_basis),
            alias_effects=np.zeros(len(self._basis.alias_effects)),
        )
        solution = replace(solution, basis=basis, df_model=regressor_basis.shape[1] + self._absorbed_df)
        return build_normal_equations(self._design_spec, solution, self._summary.row_count)


def _compute_first_stage_psi(scaled_residual_map: LinearMap, fitted_rows: FittedRows) -> Floats:
    """Compute the weighted and scaled first-stage residuals, shape (row_count,)."""
    psi: Floats = fitted_rows.apply_map(scaled_residual_map)[0]
    weights = fitted_rows.design_batch.weights
    return psi if weights is None else psi * weights
