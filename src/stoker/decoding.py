"""From JSON or TOML values to dataclasses, with every key and type checked.

Not msgspec, which ignores a dataclass's unknown keys. Nor pydantic, which takes `steps = true` as 1 or, if
strict, no dict for a dataclass; rewording its errors and suggesting a key would take about as much code.
"""

import dataclasses
import types
from pathlib import Path
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

from stoker.errors import InputError, suggest

T = TypeVar("T")

_TYPE_NAMES = {int: "a whole number", float: "a number", str: "text", bool: "true or false", Path: "a path"}


def decode(kind: type[T], value: object, source: str) -> T:
    """Build the dataclass `kind` from `value`. `source` names where it came from, for errors."""
    return cast(T, _decode(kind, value, source, ""))


def decode_fields(kind: type, values: dict[str, Any], source: str, prefix: str = "") -> dict[str, Any]:
    """Check and convert some of the fields of the dataclass `kind`."""
    hints = get_type_hints(kind)
    names = [field.name for field in dataclasses.fields(kind)]
    for key in values:
        if key not in names:
            raise InputError(f'{source}: unknown key "{prefix}{key}". {suggest(key, names)}')
    return {key: _decode(hints[key], item, source, prefix + key) for key, item in values.items()}


def _decode(kind: Any, value: Any, source: str, key: str) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, types.UnionType):
        if value is None and types.NoneType in arguments:
            return None
        *others, last = (option for option in arguments if option is not types.NoneType)
        for option in others:
            if type(value) is option or ((type(value), option) == (int, float) and int not in arguments):
                return option(value)
        return _decode(last, value, source, key)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        for field in dataclasses.fields(kind):
            if field.name not in value and field.default is field.default_factory is dataclasses.MISSING:
                raise InputError(f'{source} lacks the key "{field.name}"' + f' in "{key}"' * bool(key) + ".")
        return kind(**decode_fields(kind, value, source, f"{key}." if key else ""))
    if origin in (list, tuple) and isinstance(value, list | tuple):
        return origin(_decode(arguments[0], item, source, key) for item in value)
    if origin is dict and isinstance(value, dict):
        return {name: _decode(arguments[1], item, source, f"{key}.{name}") for name, item in value.items()}
    if kind is Any or type(value) is kind or (origin is Literal and value in arguments):
        return value
    if (kind, type(value)) in ((float, int), (Path, str)):
        return kind(value)
    if origin is Literal:
        wanted = "one of " + ", ".join(map(str, arguments))
    else:
        wanted = _TYPE_NAMES.get(kind, "a list" if origin in (list, tuple) else "a table")
    raise InputError(f'{source}: "{key}" must be {wanted}, not {value!r}.')
