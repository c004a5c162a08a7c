"""What the estimators share: validation of the training data, prediction and tags."""

import warnings
from typing import Any, ClassVar, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted, validate_data

from fitline.arrays import Floats
from fitline.errors import FitlineError
from fitline.linalg.feature_matrix import Matrix
from fitline.sklearn.validation import is_clean_array, replace_masked_with_nan, validate_sample_weight


class TrainingData(NamedTuple):
    """The validated arguments of `fit`. `targets` has shape (row_count, target_count), and `weights` may be None."""

    features: Matrix
    targets: Floats
    weights: Floats | None
    is_target_1d: bool

    @property
    def total_weight(self) -> float:
        """The sum of the weights, or the number of rows."""
        return float(len(self.targets) if self.weights is None else self.weights.sum())


class LinearRegressor(RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """A regressor on dense or sparse matrices whose `fit` sets `coef_` and `intercept_`."""

    _supports_multiple_targets: ClassVar[bool] = True
    _feature_dtypes: ClassVar[list[type]] = [np.float64]

    def _validate_training_data(self, X: Any, y: Any, sample_weight: Any, *, reset: bool = True) -> TrainingData:
        """Validate the arguments of `fit`. With `reset`, store the count and names of the features."""
        if reset and is_clean_array(X, (2,)) and is_clean_array(y, (1,)) and len(X) == len(y):
            self.n_features_in_ = X.shape[1]
            self.__dict__.pop("feature_names_in_", None)
        else:
            X, y = validate_data(
                self,
                replace_masked_with_nan(X),
                replace_masked_with_nan(y),
                reset=reset,
                accept_sparse=["csr", "csc"],
                dtype=self._feature_dtypes,
                multi_output=self._supports_multiple_targets,
                y_numeric=True,
            )
        weights = None
        if sample_weight is not None:
            weights = validate_sample_weight(replace_masked_with_nan(sample_weight), len(y))
        return TrainingData(X, np.asarray(y, dtype=np.float64).reshape(len(y), -1), weights, y.ndim == 1)

    def _set_coefficients(self, slopes: Floats, intercepts: Floats, is_target_1d: bool) -> None:
        """Set `coef_` and `intercept_` from arrays with one row for each target."""
        self.coef_: Floats = slopes[0] if len(slopes) == 1 else slopes
        self.intercept_: float | Floats = float(intercepts[0]) if is_target_1d else intercepts

    def predict(self, X: Any) -> Floats:
        """Predict each row of `X`, as `X @ coef_.T + intercept_`."""
        is_fitted_on_array = hasattr(self, "coef_") and not hasattr(self, "feature_names_in_")
        if not (is_fitted_on_array and is_clean_array(X, (2,)) and X.shape[1] == self.n_features_in_):
            check_is_fitted(self)
            X = validate_data(self, replace_masked_with_nan(X), accept_sparse=["csr", "csc"], reset=False)
        predictions: Floats = X @ self.coef_.T + self.intercept_
        return predictions

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.target_tags.multi_output = self._supports_multiple_targets
        return tags


def warn_not_converged() -> None:
    """Emit scikit-learn's `ConvergenceWarning`."""
    warnings.warn("The solver did not converge. Increase `max_iter` or `tol`.", ConvergenceWarning, stacklevel=4)


def validate_supported(parameter_name: str, value: Any, supported_values: tuple[Any, ...]) -> None:
    """Raise an error for a value of a scikit-learn parameter that fitline does not implement."""
    if not any(type(value) is type(supported) and value == supported for supported in supported_values):
        choices = " or ".join(map(repr, supported_values))
        raise FitlineError(f"`{parameter_name}` must be {choices}; got {value!r}.")
