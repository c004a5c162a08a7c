"""A drop-in replacement for scikit-learn's `LinearRegression`."""

from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse
from sklearn.utils.metaestimators import available_if

from fitline.api.arguments import SpecOptions, resolve_wide_arguments
from fitline.api.model import Model
from fitline.api.wide_model import create_wide_model
from fitline.arrays import Floats
from fitline.data.memory import MemoryTable
from fitline.data.sparse import SparseTable
from fitline.data.table import Table
from fitline.design.design import Weighting
from fitline.errors import FitlineError
from fitline.estimators.penalties import ElasticNet
from fitline.fitting.arrays import plan_array_fit
from fitline.fitting.pipeline import FitPlan
from fitline.fitting.small_arrays import try_fit_small_arrays
from fitline.fitting.targets import fit_many_targets
from fitline.fitting.update import update_fit
from fitline.fitting.wide import fit_wide, is_wide_matrix
from fitline.formula.expression import Node, make_column_node, quote_column_name
from fitline.linalg.feature_matrix import is_sparse
from fitline.linalg.solution import Solution
from fitline.results.fitted_model import FittedModel
from fitline.sklearn.base import LinearRegressor, TrainingData
from fitline.specification.model_spec import ModelSpec

_MAX_UNDERDETERMINED_COLUMNS = 1000


class LinearRegression(LinearRegressor):
    """Least squares, with an optional `penalty`. `model_` is the fitted `Model`, or a list for several targets.

    `copy_X`, `n_jobs` and `tol` are accepted for compatibility and ignored: the input is never modified, all cores
    are used, and the solver is direct.
    """

    _feature_dtypes: ClassVar[list[type]] = [np.float64, np.float32]
    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        "fit_intercept": ["boolean"],
        "positive": ["boolean"],
        "copy_X": ["boolean"],
        "penalty": [ElasticNet, None],
        "n_jobs": [Integral, None],
        "tol": [Real],
    }

    def __init__(
        self,
        *,
        fit_intercept: bool = True,
        penalty: ElasticNet | None = None,
        positive: bool = False,
        tol: float = 1e-6,
        copy_X: bool = True,
        n_jobs: int | None = None,
    ) -> None:
        self.fit_intercept = fit_intercept
        self.penalty = penalty
        self.positive = positive
        self.tol = tol
        self.copy_X = copy_X
        self.n_jobs = n_jobs

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model, discarding any earlier fit.

        Args:
            X: A dense or sparse matrix of shape (row_count, feature_count).
            y: Shape (row_count,) or (row_count, target_count).
            sample_weight: Precision weights: a scalar, or shape (row_count,).
        """
        self._validate_params()
        self._fit_validated(self._validate_training_data(X, y, sample_weight))
        return self

    def _fit_validated(self, data: TrainingData) -> None:
        self._pending_data: TrainingData | None = None
        row_count, column_count = data.features.shape
        is_underdetermined = column_count > max(row_count, _MAX_UNDERDETERMINED_COLUMNS) and self.penalty is None
        if is_underdetermined or is_wide_matrix(data.features, self.penalty):
            self._fit_wide(data)
            return
        is_default = self.fit_intercept and self.penalty is None and not self.positive and data.weights is None
        if is_default and data.is_target_1d and not hasattr(self, "feature_names_in_"):
            small_fit = try_fit_small_arrays(data.features, data.targets[:, 0])
            if small_fit:
                self._set_fitted_attributes([small_fit], is_target_1d=True)
                return
        table, weighting, target_names = self._create_table(data)
        terms = "." if self.fit_intercept else ". - 1"

        def plan_target(target: Node) -> FitPlan:
            spec = ModelSpec(
                f"{quote_column_name(target.name)} ~ {terms}",
                weights=weighting.weight_column,
                penalty=self.penalty,
                bounds="nonnegative" if self.positive else None,
            )
            return plan_array_fit(table, spec, target.name, has_intercept=self.fit_intercept, excluded=target_names)

        fits = fit_many_targets(list(map(make_column_node, target_names)), plan_target)
        self._set_fitted_attributes([fit.build_fit() for fit in fits], data.is_target_1d)

    def _fit_wide(self, data: TrainingData) -> None:
        """Fit without a p × p matrix. Without a penalty, the slopes are those of minimum norm."""
        spec_options = SpecOptions(penalty=self.penalty, bounds="nonnegative" if self.positive else None)
        fits = []
        for target in data.targets.T:
            wide_data = resolve_wide_arguments(data.features, None, target, data.weights, None, **spec_options)
            fits.append(fit_wide(wide_data, has_intercept=self.fit_intercept))
        models: list[Model] = [create_wide_model(fit) for fit in fits]
        coefficients = np.array([np.r_[fit.intercept, fit.expand_values(fit.slopes)] for fit in fits])
        self._set_models(models, coefficients, data.is_target_1d)
        self.__dict__.pop("rank_", None)
        self._solution: Solution | None = None

    @available_if(lambda self: self.penalty is None and not self.positive)  # type: ignore[untyped-decorator]
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Update the model with new rows. The result equals one fit to all rows passed so far."""
        is_first_batch = not hasattr(self, "model_")
        data = self._validate_training_data(X, y, sample_weight, reset=is_first_batch)
        models = [] if is_first_batch else self.model_ if isinstance(self.model_, list) else [self.model_]
        if models and len(models) != data.targets.shape[1]:
            raise FitlineError(
                f"`y` has {data.targets.shape[1]} targets, but the model was fitted with {len(models)}. "
                "Pass the same targets in every call."
            )
        if is_first_batch or self._pending_data is not None:
            self._validate_params()
            data = _concatenate_rows([data] if is_first_batch else [self._pending_data, data])
            self._fit_validated(data)
            self._pending_data = data if self._solution is None else None  # A wide fit keeps no sums.
            return self
        table, weighting, _ = self._create_table(data)
        updated_fits = [update_fit(model._fit.with_design(weighting=weighting), table) for model in models]
        self._set_fitted_attributes(updated_fits, data.is_target_1d)
        return self

    def _create_table(self, data: TrainingData) -> tuple[Table, Weighting, list[str]]:
        """Return the table, its weighting and the names of its targets."""
        target_count = data.targets.shape[1]
        base_names = ["y"] if target_count == 1 else [f"y{index + 1}" for index in range(target_count)]
        feature_names = self._get_feature_names()
        reserved_names = {name.casefold() for name in feature_names}
        target_names = [_create_unique_name(name, reserved_names) for name in base_names]
        columns = dict(zip(target_names, data.targets.T, strict=True))
        weighting = Weighting()
        if data.weights is not None:
            weights_name = _create_unique_name("weight", reserved_names)
            columns[weights_name] = data.weights
            weighting = Weighting(weights_name)
        if is_sparse(data.features):
            return SparseTable(data.features, feature_names, columns), weighting, target_names
        return MemoryTable(dict(zip(feature_names, data.features.T, strict=True)) | columns), weighting, target_names

    def _get_feature_names(self) -> list[str]:
        if hasattr(self, "feature_names_in_"):
            return list(self.feature_names_in_)
        return [f"x{index + 1}" for index in range(self.n_features_in_)]

    def _set_fitted_attributes(self, fits: list[FittedModel], is_target_1d: bool) -> None:
        """Set scikit-learn's fitted attributes from one model for each target."""
        # Shape (target_count, 1 + feature_count), with the intercept first.
        if self.positive:
            coefficients = np.array([fit.solution.coef for fit in fits])
        else:
            coefficients = np.array([_compute_minimum_norm_coefficients(fit) for fit in fits])
        self._set_models([Model(fit) for fit in fits], coefficients, is_target_1d)
        self._solution = fits[0].solution
        self.rank_ = int(fits[0].solution.is_estimated[1:].sum())

    def _set_models(self, models: list[Model], coefficients: Floats, is_target_1d: bool) -> None:
        self.model_: Model | list[Model] = models[0] if is_target_1d else models
        self.coef_ = coefficients[0, 1:] if is_target_1d else coefficients[:, 1:]
        self.intercept_ = float(coefficients[0, 0]) if is_target_1d else coefficients[:, 0]

    @property
    def singular_(self) -> Floats:
        """The singular values of `X`, which is centered if there is an intercept. Shape (feature_count,)."""
        if self._solution is None or self._solution.basis is None:
            raise AttributeError("`singular_` is not available for a penalized or wide fit.")
        gram_factor = self._solution.compute_gram_factor(center=self.fit_intercept)[:, 1:]
        # Rows of zeros ensure one singular value for each feature, even if the factor has fewer rows than columns.
        feature_count = gram_factor.shape[1]
        padding = np.zeros((feature_count, feature_count), dtype=gram_factor.dtype)
        return np.linalg.svd(np.vstack([gram_factor, padding]), compute_uv=False).astype(np.float64)


def _create_unique_name(name: str, reserved_names: set[str]) -> str:
    while name in reserved_names:
        name += "_"
    return name


def _concatenate_rows(batches: list[Any]) -> TrainingData:
    """Copy the rows of several `TrainingData` into one."""
    is_any_sparse = any(is_sparse(batch.features) for batch in batches)
    features = [sparse.csr_array(batch.features) if is_any_sparse else batch.features for batch in batches]
    weights = None
    if any(batch.weights is not None for batch in batches):
        weights = np.concatenate(
            [np.ones(len(batch.targets)) if batch.weights is None else batch.weights for batch in batches]
        )
    return TrainingData(
        sparse.vstack(features, format="csr") if is_any_sparse else np.vstack(features),
        np.vstack([batch.targets for batch in batches]),
        weights,
        batches[-1].is_target_1d,
    )


def _compute_minimum_norm_coefficients(fit: FittedModel) -> Floats:
    """Return the least-squares solution whose slopes have the smallest Euclidean norm, as scikit-learn does.

    It differs from the fitted coefficients only if columns are aliased. The result has shape (1 + feature_count,),
    with the intercept first.
    """
    coefficients = fit.solution.coef
    basis = fit.solution.basis
    if basis is None or not len(basis.alias_tolerance):
        return coefficients
    null_space = basis.alias_map.uncentered_matrix  # shape (1 + feature_count, alias_count)
    null_space = null_space / np.abs(null_space[1:]).max(axis=0)
    null_space_coordinates = np.linalg.lstsq(null_space[1:], coefficients[1:])[0]
    minimum_norm_coefficients: Floats = coefficients - null_space @ null_space_coordinates
    return minimum_norm_coefficients
