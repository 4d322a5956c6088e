"""Validates keyword arguments against the signature of the class that will receive them."""

import inspect
from annotationlib import Format, ForwardRef
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any

from pydantic import Field, PydanticUserError

from sb3_ext.common.schema import check_keys, validate_value

type Annotations = dict[str, Any]

_Positive = Annotated[float, Field(ge=1, allow_inf_nan=False)]
_NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_Fraction = Annotated[float, Field(ge=0, le=1, allow_inf_nan=False)]
# SB3 does not check these ranges.
RANGES: Annotations = {
    **dict.fromkeys(["n_steps", "n_epochs", "batch_size", "buffer_size", "train_freq", "policy_delay"], _Positive),
    **dict.fromkeys(["target_update_interval", "n_actors", "envs_per_actor"], _Positive),
    **dict.fromkeys(["learning_rate", "actor_learning_rate", "learning_starts", "noise_std"], _NonNegative),
    "saturation_penalty": _NonNegative,
    **dict.fromkeys(["gamma", "tau", "gae_lambda", "noise_epsilon"], _Fraction),
    **dict.fromkeys(["exploration_initial_eps", "exploration_final_eps"], _Fraction),
}


def get_parameters(target: Callable[..., object]) -> dict[str, inspect.Parameter]:
    """Return the named parameters of a function, or of a class and of the bases that its `**kwargs` reach."""
    functions = [target]
    if isinstance(target, type):
        functions = [vars(base)["__init__"] for base in target.__mro__[:-1] if "__init__" in vars(base)]
    named: dict[str, inspect.Parameter] = {}
    for function in functions:
        parameters = inspect.signature(function, annotation_format=Format.FORWARDREF).parameters
        for name, parameter in parameters.items():
            if name != "self" and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                named.setdefault(name, parameter)
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            break
    return named


def get_annotations(target: Callable[..., object], exclude: Collection[str] = ()) -> Annotations:
    """Return the type of each parameter that is not in `exclude`."""
    parameters = get_parameters(target)
    return {name: _get_annotation(parameters[name]) for name in parameters if name not in exclude}


def _get_annotation(parameter: inspect.Parameter) -> Any:
    if parameter.annotation is parameter.empty or isinstance(parameter.annotation, str | ForwardRef):
        return bool if isinstance(parameter.default, bool) else Any
    return parameter.annotation


def validate_kwargs(kwargs: Mapping[str, Any], annotations: Annotations, source: str) -> dict[str, Any]:
    """Reject unknown keys and values of the wrong type, and convert values such as 1e6 for an `int`."""
    check_keys(kwargs, annotations, source)
    return {key: _validate_argument(key, value, annotations[key], source) for key, value in kwargs.items()}


def parse_text_kwargs(kwargs: Mapping[str, Any], target: Callable[..., object], source: str) -> dict[str, Any]:
    """Parse the text given for a boolean or a number, since "false" is truthy.

    This is for third-party code, whose annotations may be too narrow for `validate_kwargs`.
    """
    scalar_types = [bool, int, float, bool | None, int | None, float | None]
    annotations = {key: value for key, value in get_annotations(target).items() if value in scalar_types}
    text = {key: value for key, value in kwargs.items() if isinstance(value, str) and key in annotations}
    return {**kwargs, **validate_kwargs(text, annotations, source)}


def is_plain_data(value: object) -> bool:
    """Return whether YAML could have produced `value`."""
    if isinstance(value, dict):
        return all(map(is_plain_data, value.values()))
    if isinstance(value, list | tuple):
        return all(map(is_plain_data, value))
    return value is None or type(value) in (bool, int, float, str)


def _validate_argument(key: str, value: Any, annotation: Any, source: str) -> Any:
    if annotation is Any or not is_plain_data(value):
        return value
    try:
        converted = validate_value(annotation, None if value == "None" else value, key, source)
    except PydanticUserError:  # the annotation refers to a name that is imported only for type checkers
        return value
    if type(converted) not in (int, float):
        return converted
    if isinstance(value, bool) or converted != converted:
        raise ValueError(f"{source}: {key} must be a finite number, not {value!r}")
    number = value if type(value) is int else converted
    if key in RANGES:
        validate_value(RANGES[key], number, key, source)
    return number
