"""What makes a function one of the public ones."""

from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from functools import wraps
from inspect import Parameter, signature
from typing import Any, Literal, get_args, get_origin, get_type_hints

from priorsam.pipeline.basics.files import redact
from priorsam.pipeline.basics.guest import visit
from priorsam.pipeline.errors import PriorsamError

_NETWORK = ("botocore", "aiobotocore", "aiohttp", "httpx", "httpcore")  # their errors are no OSError


def command[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """It is a good guest, refuses unknown keywords, and shows each of its `**flags` to `help` and to notebooks."""
    declared, parameters = signature(function), {}
    for name, parameter in declared.parameters.items():
        if parameter.kind is not Parameter.VAR_KEYWORD:
            parameters[name] = parameter
            continue
        for key, hint in get_type_hints(*get_args(parameter.annotation)).items():
            parameters[key] = Parameter(key, Parameter.KEYWORD_ONLY, default=..., annotation=hint)

    @wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        for key, value in keywords.items():
            if key not in parameters:
                raise PriorsamError(f"{function.__qualname__}: unknown key '{key}'.")
            if get_origin(hint := parameters[key].annotation) is Literal and value not in get_args(hint):
                raise PriorsamError(f"`{key}` is one of {', '.join(get_args(hint))}, and cannot be {value!r}.")
        try:
            with visit():
                return function(*arguments, **keywords)
        except Exception as error:
            if not type(error).__module__.startswith(_NETWORK):
                raise
            cause = redact(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
            raise PriorsamError(
                f"A server cannot be used ({cause}). Check the network and your credentials."
            ) from error

    vars(call)["__signature__"] = declared.replace(parameters=list(parameters.values()))
    return call


def with_flags[Options: Any](options: Options, flags: Mapping[str, Any]) -> Options:
    """A dataclass, with those of its fields changed that `flags` name."""
    return replace(options, **{field.name: flags[field.name] for field in fields(options) if field.name in flags})
