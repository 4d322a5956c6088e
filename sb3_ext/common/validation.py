"""Checks of arguments and of data from envs."""

from numbers import Integral

import numpy as np


def require_count(value: object, name: str, minimum: int = 1) -> None:
    """Raise `ValueError` unless `value` is an integer of at least `minimum`."""
    if not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}")


def require_fraction(value: float, name: str) -> None:
    """Raise `ValueError` unless `value` is in [0, 1]."""
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be in [0, 1], not {value}")


def require_finite(values: np.ndarray, name: str) -> None:
    """Raise `ValueError`, with the index of the env, if `values` [n_envs, ...] contains NaN or infinity."""
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        index = tuple(np.argwhere(~np.isfinite(values))[0])
        cause = "NaN" if np.isnan(values[index]) else "infinite"
        raise ValueError(f"the {name} of env {index[0]} is {cause}: learning needs finite numbers, so fix the env")
