"""Turn pydantic's findings into messages with a key and a fix."""

from collections.abc import Sequence
from typing import Any, TypeVar, get_args, get_origin

from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from pipeline.errors import BadSetting, suggest

S = TypeVar("S", bound=BaseModel)
_MAPPING = "expected keys with values, indented below it"
_EXPECTED = {
    "model_type": _MAPPING,
    "dict_type": _MAPPING,
    "tuple_type": "expected a list, such as [a, b]",
    "string_type": "expected text (quote it if it looks like a number)",
}


def parse(kind: type[S], value: Any) -> S:
    """Validate a section, and raise `BadSetting` for its first fault."""
    try:
        return kind.model_validate(value)
    except ValidationError as error:
        # A misspelt key is also a missing one, and the first of those says more.
        first = min(error.errors(), key=lambda item: item["type"] != "extra_forbidden")
        place, problem = _explain(kind, dict(first), value)
        raise BadSetting(tuple(map(str, place)), problem) from None


def _explain(kind: type[BaseModel], found: dict[str, Any], value: Any) -> tuple[Sequence[str | int], str]:
    place = _written_part(found["loc"], value)
    given, context = found["input"], found.get("ctx", {})
    if found["type"] == "missing" and isinstance(found["loc"][-1], str):
        return found["loc"], f"this key is missing. Add it{_choices(kind, found['loc'])}."
    if found["type"] == "extra_forbidden":
        return place, f"unknown key. {suggest(str(place[-1]), _fields(kind, found['loc'][:-1]))}"
    if found["type"] == "value_error":
        return place, str(context["error"])
    if found["type"] == "literal_error":
        return place, f"{given!r} is not supported. Choose {context['expected'].replace('False', 'false')}."
    expected = _EXPECTED.get(found["type"], found["msg"].replace("Input should be", "expected"))
    return place, f"{expected}; found {'nothing' if given is None else repr(given)[:60]}."


def _choices(kind: type[BaseModel], location: tuple[str | int, ...]) -> str:
    """List the values that a key takes, where there are only a few."""
    field = _fields(kind, location[:-1]).get(str(location[-1]))
    choices = TypeAdapter(field.rebuild_annotation()).json_schema().get("enum") if field else None
    return f" ({', '.join(map(str, choices))})" if choices else ""


def _written_part(location: tuple[str | int, ...], value: Any) -> list[str | int]:
    """Cut off what pydantic adds to a location, such as the member of a union."""
    place = []
    for part in location:
        if not ((isinstance(value, dict) and part in value) or (isinstance(value, list) and part in range(len(value)))):
            break
        place.append(part)
        value = value[part]  # type: ignore[index]
    return place


def _fields(kind: type[BaseModel], location: tuple[str | int, ...]) -> dict[str, FieldInfo]:
    """Return the keys that are valid at a location."""
    fields = {field.alias or name: field for name, field in kind.model_fields.items()}
    if not location:
        return fields
    annotation = fields[str(location[0])].annotation
    depth = 1
    while (origin := get_origin(annotation)) in (dict, tuple):  # skip each name or index within
        annotation, depth = get_args(annotation)[origin is dict], depth + 1
    return _fields(_sections_in(annotation)[0], location[depth:])


def sections_of(kind: type[BaseModel]) -> dict[str, type[BaseModel]]:
    """Return the keys that hold further keys."""
    return {key: found[0] for key, field in _fields(kind, ()).items() if (found := _sections_in(field.annotation))}


def _sections_in(annotation: Any) -> list[type[BaseModel]]:
    if inner := get_args(annotation):
        return [section for part in inner for section in _sections_in(part)]
    return [annotation] if isinstance(annotation, type) and issubclass(annotation, BaseModel) else []
