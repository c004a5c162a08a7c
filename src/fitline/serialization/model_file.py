"""Write and read the model file: strict JSON with a digest. Loading it runs no code."""

import hashlib
import json
import math
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from fitline.errors import FitlineError
from fitline.output import PathLike, expand_home_directory, write_text
from fitline.postestimation.statistics import get_named_estimates
from fitline.results.fitted_model import FittedModel
from fitline.results.wide_fit import WideFit
from fitline.serialization.decoder import decode_model
from fitline.serialization.encoder import encode_model
from fitline.serialization.format_1 import migrate_format_1
from fitline.serialization.format_2 import migrate_format_2
from fitline.serialization.schema import FORMAT_NAME, FORMAT_VERSION, Json, ModelRecord
from fitline.serialization.wide import WideRecord, decode_wide_fit, encode_wide_fit

_MIGRATIONS = {1: migrate_format_1, 2: migrate_format_2}  # each gives the JSON of the next version
_DECODING_ERRORS = (LookupError, TypeError, ValueError, AttributeError, RecursionError, msgspec.ValidationError)


def save_fit(fit: FittedModel | WideFit, path: PathLike) -> None:
    """Write the file, with each top-level key on a line of its own."""
    content: Json = {"format": FORMAT_NAME, "version": FORMAT_VERSION}
    if isinstance(fit, WideFit):
        content["wide"] = _convert_to_json(encode_wide_fit(fit))
    else:
        content["formula"] = str(fit.design.formula)
        estimates = get_named_estimates(fit).items()
        content["coef"] = {name: value if math.isfinite(value) else None for name, value in estimates}
        content |= _convert_to_json(encode_model(fit))
    content["sha256"] = _compute_digest(content)
    lines = (f" {json.dumps(key)}: {json.dumps(value, separators=(',', ':'))}" for key, value in content.items())
    write_text(path, "{\n" + ",\n".join(lines) + "\n}\n")


def load_fit(path: PathLike) -> FittedModel | WideFit:
    """Read a file of any released format, or raise an error that says what is wrong with it."""
    content = _read_json(path)
    version = content.get("version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise FitlineError(
            f"{path} has format version {version}, and this fitline reads up to {FORMAT_VERSION}. Upgrade fitline."
        )
    try:
        return _decode_content(content)
    except _DECODING_ERRORS as error:
        raise FitlineError(
            f"{path} was damaged or edited after it was saved (in format 2, sorting its keys is an edit). "
            "Save the model again; to specify coefficients yourself, use fl.line."
        ) from error


def _decode_content(content: Json) -> FittedModel | WideFit:
    if content.pop("sha256") != _compute_digest(content):
        raise ValueError("The digest does not match the content.")
    for version in range(content["version"], FORMAT_VERSION):
        content = _convert_to_json(_MIGRATIONS[version](content))
    if "wide" in content:
        return decode_wide_fit(msgspec.convert(content["wide"], WideRecord, strict=False, dec_hook=_decode_array))
    fit = decode_model(msgspec.convert(content, ModelRecord, strict=False, dec_hook=_decode_array))
    get_named_estimates(fit)  # raises if the arrays do not match the columns
    return fit


def _read_json(path: PathLike) -> Json:
    try:
        content = json.loads(expand_home_directory(path).read_bytes())
    except OSError as error:
        raise FitlineError(f"Cannot read the model {path}: {error.strerror}. Check the path.") from error
    except (ValueError, RecursionError) as error:
        raise FitlineError(
            f"{path} is not a complete model file: its JSON is cut short or invalid. "
            "Check that it names the model and not the data, or save the model again."
        ) from error
    if not isinstance(content, dict) or content.get("format") != FORMAT_NAME:
        raise FitlineError(f"{path} is not a fitline model. Make one with model.save or `fitline fit --save`.")
    return content


def _compute_digest(content: Json) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _convert_to_json(value: Any) -> Any:
    """Convert records to objects and arrays to nested lists. JSON has no NaN or infinity, so those become text."""
    return _format_non_finite(msgspec.to_builtins(value, enc_hook=_encode_array))


def _encode_array(value: Any) -> Any:
    return dict(value) if isinstance(value, Mapping) else value.tolist()


def _format_non_finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _format_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_format_non_finite(item) for item in value]
    return repr(value) if isinstance(value, float) and not math.isfinite(value) else value


def _decode_array(array_type: type, content: Any) -> Any:
    array = np.array(content)
    return array if array.dtype.kind in "fib" else np.array(content, dtype=np.float64)
