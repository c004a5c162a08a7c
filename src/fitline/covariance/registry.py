"""The values that `se=` takes, and the covariance estimator for each."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, get_args

from fitline.covariance.base import ClassicalCovariance, CovarianceEstimator
from fitline.covariance.bootstrap import WildBootstrap, WildBootstrapCovariance
from fitline.covariance.cluster import Cluster, create_cluster_covariance
from fitline.covariance.hac import HacCovariance, NeweyWest
from fitline.covariance.heteroscedastic import HeteroscedasticCovariance, HeteroscedasticKind
from fitline.covariance.survey import Survey, SurveyCovariance
from fitline.errors import FitlineError, validate_choice
from fitline.habits import suggest_equivalent

StandardErrors = Literal["classical", "HC0", "HC1", "HC2", "HC3"] | Cluster | NeweyWest | Survey | WildBootstrap


class CovarianceType(NamedTuple):
    """A class that `se=` takes, with its name in a model file and the factory of its estimator."""

    file_name: str
    create_estimator: Callable[[Any], CovarianceEstimator]


COVARIANCE_TYPES: dict[type, CovarianceType] = {
    Cluster: CovarianceType("cluster", create_cluster_covariance),
    NeweyWest: CovarianceType("newey_west", HacCovariance),
    Survey: CovarianceType("survey", SurveyCovariance),
    WildBootstrap: CovarianceType("wild_bootstrap", WildBootstrapCovariance),
}

_NAMED_ESTIMATORS: dict[str, CovarianceEstimator] = {
    "classical": ClassicalCovariance(),
    **{kind: HeteroscedasticCovariance(kind) for kind in get_args(HeteroscedasticKind)},
}


def create_covariance_estimator(se: StandardErrors) -> CovarianceEstimator:
    """Create the covariance estimator for a value of `se=`, or raise an error that lists the choices."""
    if type(se) in COVARIANCE_TYPES:
        return COVARIANCE_TYPES[type(se)].create_estimator(se)
    if suggestion := suggest_equivalent("se", se):
        raise FitlineError(f"`se` cannot be {se!r}. {suggestion}")
    validate_choice("se", se, list(_NAMED_ESTIMATORS))
    return _NAMED_ESTIMATORS[str(se)]
