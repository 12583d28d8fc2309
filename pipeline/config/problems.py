"""Turn pydantic's findings into messages with a line, a key and a fix."""

from typing import Any, TypeVar, get_args, get_origin

from pydantic import BaseModel, ValidationError

from pipeline.config.document import Document, Key
from pipeline.errors import SettingsError, suggest

S = TypeVar("S", bound=BaseModel)
_MAPPING = "expected keys with values, indented below it"
_EXPECTED = {
    "model_type": _MAPPING,
    "dict_type": _MAPPING,
    "tuple_type": "expected a list, such as [a, b]",
    "string_type": "expected text (quote it if it looks like a number)",
}


def parse(kind: type[S], value: Any, document: Document, key: Key) -> S:
    """Validate one part of the document, and report its first fault."""
    try:
        return kind.model_validate(value)
    except ValidationError as error:
        # A misspelt key is also a missing one, and the first of those says more.
        first = min(error.errors(), key=lambda item: item["type"] != "extra_forbidden")
        raise _explain(kind, dict(first), value, document, key) from None


def _explain(kind: type[BaseModel], found: dict[str, Any], value: Any, document: Document, key: Key) -> SettingsError:
    place = _written_part(found["loc"], value)
    given, context = found["input"], found.get("ctx", {})
    if found["type"] == "missing" and isinstance(found["loc"][-1], str):
        return document.error([*key, *found["loc"]], "this key is missing. Add it.")
    if found["type"] == "extra_forbidden":
        problem = f"unknown key. {suggest(str(place[-1]), _keys(kind, found['loc'][:-1]))}"
    elif found["type"] == "value_error":
        problem = str(context["error"])
    elif found["type"] == "literal_error":
        problem = f"{given!r} is not supported. Choose {context['expected'].replace('False', 'false')}."
    else:
        expected = _EXPECTED.get(found["type"], found["msg"].replace("Input should be", "expected"))
        problem = f"{expected}; found {'nothing' if given is None else repr(given)[:60]}."
    return document.error([*key, *place], problem)


def _written_part(location: tuple[str | int, ...], value: Any) -> list[str | int]:
    """Cut off what pydantic adds to a location, such as the member of a union."""
    place = []
    for part in location:
        if not ((isinstance(value, dict) and part in value) or (isinstance(value, list) and part in range(len(value)))):
            break
        place.append(part)
        value = value[part]  # type: ignore[index]
    return place


def _keys(kind: type[BaseModel], location: tuple[str | int, ...]) -> list[str]:
    """List the keys that are valid at a location."""
    fields = {field.alias or name: field for name, field in kind.model_fields.items()}
    if not location:
        return list(fields)
    annotation = fields[str(location[0])].annotation
    depth = 1
    while (origin := get_origin(annotation)) in (dict, tuple):  # skip each name or index within
        annotation, depth = get_args(annotation)[origin is dict], depth + 1
    return _keys(_sections_in(annotation)[0], location[depth:])


def _sections_in(annotation: Any) -> list[type[BaseModel]]:
    if inner := get_args(annotation):
        return [section for part in inner for section in _sections_in(part)]
    return [annotation] if isinstance(annotation, type) and issubclass(annotation, BaseModel) else []
