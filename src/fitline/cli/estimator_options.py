"""Option groups for the estimator: standard errors, penalties, gradient descent, losses and bounds."""

import re
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal, cast

from typer import Option

import fitline as fl
from fitline.cli.options import CrossValidationOptions

SpreadOption = Annotated[
    fl.SpreadRule | None,
    Option(help="The width of prediction intervals. Default: constant for a formula with classical standard errors."),
]

_QUANTILE_LOSS_PATTERN = r"(?:q(?:uantile)?[:=]?)?(\d*\.\d+)"  # such as 0.9, q0.9 or quantile=0.9


@dataclass(frozen=True)
class StandardErrorOptions:
    """Options for the type of standard errors."""

    topic: ClassVar[str] = "Standard errors"
    se: Annotated[
        Literal["classical", "HC0", "HC1", "HC2", "HC3", "newey-west", "survey", "sandwich", "jackknife", "wild"],
        Option(
            case_sensitive=False, help="The type of standard errors. The last three choose the method for --cluster."
        ),
    ] = "classical"
    cluster: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="Cluster the standard errors by this column. Repeatable.")
    ] = None
    strata: Annotated[str | None, Option(metavar="COLUMN", help="survey: the strata.")] = None
    lags: Annotated[int | None, Option(help="The maximum lag of Newey-West standard errors.")] = None
    draws: Annotated[int, Option(help="The number of wild bootstrap replications.")] = 9999

    def create_standard_errors(self, order: str | None, seed: int = 0) -> fl.StandardErrors:
        """Create the `se` argument of `fl.fit`. `order` is the time column for Newey-West standard errors."""
        se_type = self.se
        if self.lags is not None and se_type == "classical":
            se_type = "newey-west"
        has_cluster_conflict = bool(self.cluster) and se_type not in (
            "classical",
            "survey",
            "sandwich",
            "jackknife",
            "wild",
        )
        has_lags_conflict = self.lags is not None and se_type != "newey-west"
        if has_cluster_conflict or has_lags_conflict:
            raise fl.FitlineError(
                "--se, --cluster and --lags specify different types of standard errors. Specify only one type."
            )

        cluster: str | list[str] | None = self.cluster
        if self.cluster and len(self.cluster) == 1:
            cluster = self.cluster[0]
        if se_type == "survey":
            return fl.Survey(self.strata, cast(str | None, cluster))  # which rejects a list of columns
        if se_type == "wild":
            return fl.WildBootstrap(cast(str | None, cluster), self.draws, seed)  # which rejects a list of columns
        if se_type == "sandwich" or se_type == "jackknife":
            if not cluster:
                raise fl.FitlineError(f"--se {se_type} needs the column of the clusters. Add --cluster COLUMN.")
            return fl.Cluster(cluster, se_type)
        if cluster:
            return fl.Cluster(cluster)
        if se_type == "newey-west":
            return fl.NeweyWest(self.lags, order)
        return se_type


@dataclass(frozen=True)
class DependenceOptions:
    """The flags for autoregressive errors and random effects."""

    topic: ClassVar[str] = "Dependent errors"

    ar: Annotated[int | None, Option(metavar="P", help="Fit autoregressive errors with this many lags.")] = None
    likelihood: Annotated[
        fl.LikelihoodChoice, Option(help="The likelihood for --ar, or for random effects such as '(1 | school)'.")
    ] = "reml"

    def create_correlation(self) -> fl.AR | None:
        """Create the value of `correlation=`."""
        return None if self.ar is None else fl.AR(self.ar)


@dataclass(frozen=True)
class PenaltyOptions:
    """Options for regularization."""

    topic: ClassVar[str] = "Penalty"
    penalty: Annotated[Literal["ridge", "lasso", "elastic-net"] | None, Option(help="Regularize the coefficients.")] = (
        None
    )
    strength: Annotated[float | None, Option(help="The penalty strength. Default: tuned by cross-validation.")] = None
    l1_ratio: Annotated[float | None, Option(help="The L1 fraction of an elastic net penalty. Default: 0.5.")] = None
    standardize: Annotated[bool, Option(help="Standardize the columns for a penalty or for gradient descent.")] = True

    def create_penalty(self, validation_options: CrossValidationOptions) -> fl.ElasticNet | None:
        """Create the `penalty` argument of `fl.fit`."""
        if self.l1_ratio is not None and self.penalty != "elastic-net":
            raise fl.FitlineError("--l1-ratio applies only to an elastic net. Use --penalty elastic-net.")
        if self.penalty is None:
            if self.strength is not None:
                raise fl.FitlineError("--strength requires a penalty. Add --penalty ridge, lasso or elastic-net.")
            return None

        folds = validation_options.create_folds()
        if self.penalty == "ridge":
            return fl.Ridge(self.strength, folds=folds, standardize=self.standardize)
        if self.penalty == "lasso":
            return fl.Lasso(self.strength, folds=folds, standardize=self.standardize)
        if self.l1_ratio is None:
            return fl.ElasticNet(self.strength, folds=folds, standardize=self.standardize)
        return fl.ElasticNet(self.strength, self.l1_ratio, folds=folds, standardize=self.standardize)


@dataclass(frozen=True)
class GradientDescentOptions:
    """Options for the solver."""

    topic: ClassVar[str] = "Gradient descent"
    solver: Annotated[Literal["exact", "gd"], Option(help="The direct solver, or gradient descent (gd).")] = "exact"
    learning_rate: Annotated[float | None, Option(help="gd: the step size. Default: from the curvature.")] = None
    schedule: Annotated[
        Literal["constant", "inverse", "exponential"] | None, Option(help="gd: the learning rate schedule.")
    ] = None
    decay: Annotated[float | None, Option(help="gd: the decay rate of the schedule.")] = None
    batch_size: Annotated[int | None, Option(help="gd: the number of rows in a mini-batch. Default: all.")] = None
    momentum: Annotated[float | None, Option(help="gd: the momentum coefficient, in [0, 1).")] = None
    epochs: Annotated[int | None, Option(help="gd: the maximum number of passes over the data.")] = None
    tolerance: Annotated[float | None, Option(help="gd: stop at this relative gradient; 0 runs every epoch.")] = None
    start: Annotated[
        str | None,
        Option(metavar="VALUES", help="gd: the initial coefficients: zeros, random, or such as 'Intercept=1,x=2'."),
    ] = None

    def create_solver(self, standardize: bool, seed: int) -> fl.GradientDescent | None:
        """Create the `solver` argument of `fl.fit`."""
        if self.solver != "gd":
            self._reject_gradient_descent_flags()
            return None
        return fl.GradientDescent(
            learning_rate=self.learning_rate,
            schedule=self.schedule,
            decay=self.decay,
            batch_size=self.batch_size,
            momentum=self.momentum,
            epochs=self.epochs,
            tolerance=self.tolerance,
            start=_parse_initial_coefficients(self.start or "zeros"),
            standardize=standardize,
            seed=seed,
        )

    def _reject_gradient_descent_flags(self) -> None:
        values_by_flag = {
            "--learning-rate": self.learning_rate,
            "--schedule": self.schedule,
            "--decay": self.decay,
            "--batch-size": self.batch_size,
            "--momentum": self.momentum,
            "--epochs": self.epochs,
            "--tolerance": self.tolerance,
            "--start": self.start,
        }
        for flag, value in values_by_flag.items():
            if value is not None:
                raise fl.FitlineError(f"{flag} applies only to gradient descent. Add --solver gd.")


def _parse_initial_coefficients(text: str) -> Literal["zeros", "random"] | dict[str, float]:
    """Parse the value of --start: a keyword, or comma-separated NAME=VALUE pairs."""
    if "=" not in text:
        return cast(Literal["zeros", "random"], text)  # validated by `GradientDescent`
    coefficients = {}
    try:
        for assignment in text.split(","):
            name, value = assignment.rsplit("=", 1)
            coefficients[name.strip()] = float(value)
    except ValueError as error:
        raise fl.FitlineError(
            f"--start must be zeros, random, or values such as 'Intercept=1,x=2'; got {text!r}."
        ) from error
    return coefficients


@dataclass(frozen=True)
class ObjectiveOptions:
    """Options for the loss function and for bounds on the coefficients."""

    topic: ClassVar[str] = "Loss and bounds"
    loss: Annotated[
        str, Option(metavar="NAME", help="squared, huber, mm, deming, absolute, or a quantile such as 0.9.")
    ] = "squared"
    threshold: Annotated[
        float | None, Option(help="huber: the residual, in standard deviations, above which a row is downweighted.")
    ] = None
    variance_ratio: Annotated[float, Option(help="deming: the target's error variance over the feature's.")] = 1.0
    bounds: Annotated[
        list[str] | None, Option(metavar="LIMITS", help="nonnegative, or such as 'x=0:1' and 'z=:5'. Repeatable.")
    ] = None

    def create_loss(self, seed: int = 0) -> fl.LossChoice:
        """Create the `loss` argument of `fl.fit`."""
        if self.threshold is not None:
            if self.loss != "huber":
                raise fl.FitlineError("--threshold applies only to the Huber loss. Add --loss huber.")
            return fl.Huber(self.threshold)
        if self.loss == "deming":
            return fl.Deming(self.variance_ratio)
        if self.loss == "mm":
            return fl.MM(seed)
        quantile_match = re.fullmatch(_QUANTILE_LOSS_PATTERN, self.loss)
        if quantile_match:
            return fl.Quantile(float(quantile_match[1]))
        return cast(fl.LossChoice, self.loss)  # validated by `ModelSpec`

    def create_bounds(self) -> fl.Bounds | None:
        """Create the `bounds` argument of `fl.fit`."""
        if not self.bounds:
            return None
        if self.bounds == ["nonnegative"]:
            return "nonnegative"
        return dict(_parse_bound(text) for text in self.bounds)


def _parse_bound(text: str) -> tuple[str, tuple[float | None, float | None]]:
    """Parse NAME=LOWER:UPPER into the name and its (lower, upper) bounds. An empty bound is None."""
    try:
        name, interval = text.rsplit("=", 1)
        lower_text, upper_text = interval.split(":")
        lower = float(lower_text) if lower_text.strip() else None
        upper = float(upper_text) if upper_text.strip() else None
    except ValueError as error:
        raise fl.FitlineError(
            f"--bounds must be nonnegative, or NAME=LOWER:UPPER such as 'x=0:1'; got {text!r}."
        ) from error
    return name.strip(), (lower, upper)
