"""Types for single settings. They take the spellings that people use, and refuse what is unsafe."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, GetPydanticSchema
from pydantic_core import core_schema

from pipeline.config import locations

_NAME = re.compile(r"[A-Za-z0-9_]([A-Za-z0-9_.-]{0,78}[A-Za-z0-9_])?")
_RESERVED = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?|.*\.dvc|dvc\.(yaml|lock)|dvcfile", re.IGNORECASE)
_SIZE = re.compile(r"(\d+(?:\.\d+)?) *([KMG])(?:i?B)?", re.IGNORECASE)


class Section(BaseModel):
    # Most sections are only ever checked as parts of others, and building a checker for each would slow `plan`.
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


def spelled(**aliases: str) -> BeforeValidator:
    """Accept a choice in any letter case, and under other usual names."""
    return BeforeValidator(lambda v: aliases.get(v.strip().lower(), v.strip().lower()) if isinstance(v, str) else v)


def one_of(choices: Mapping[str, Sequence[str]]) -> GetPydanticSchema:
    """Accept the keys of `choices`, in any letter case, and the other spellings that it lists for each."""
    respell = spelled(**{other: name for name, others in choices.items() for other in others})
    schema = core_schema.literal_schema(list(choices))
    return GetPydanticSchema(lambda *_: core_schema.no_info_before_validator_function(respell.func, schema))  # type: ignore[arg-type]


def shorthand(expand: Callable[[Any], Any], accepted: Any) -> BeforeValidator:
    """Accept a short form of a setting, and list it in the JSON Schema."""
    return BeforeValidator(expand, json_schema_input_type=accepted)


def listed(item: Any) -> BeforeValidator:
    """Accept one value where a list is expected."""
    return shorthand(lambda value: value if isinstance(value, list | tuple) else [value], item | list[item])


def name_problem(name: object) -> str | None:
    """Say why a model's or engine's name cannot be a folder and a shell argument everywhere."""
    if not isinstance(name, str):
        return "YAML does not read this name as text. Start it with a letter."
    if not _NAME.fullmatch(name):
        return (
            "this name is unsafe as a path or in a shell. Use up to 80 of A-Z, a-z, 0-9, '_', '.' and '-', "
            "with no '.' or '-' at either end."
        )
    return "Windows or DVC reserves this name. Choose another." if _RESERVED.fullmatch(name) else None


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, not {str(value).lower()}.")
    return value


def _path(text: str) -> str:
    if not text.strip():
        raise ValueError("the path is empty. Give a path relative to this file.")
    if re.search(r"[\x00-\x1f]", text):
        raise ValueError("inside double quotes a backslash is an escape. Use forward slashes, or single quotes.")
    return text.strip().replace("\\", "/")


def _source(text: str) -> str:
    if text.endswith(".py"):
        raise ValueError(f"name the function too, as in '{text}:build'.")
    return text


def _function(text: str) -> str:
    if not locations.function(text):
        raise ValueError(f"expected 'file.py:name' or 'package.module:name', not '{text}'.")
    return text


def _bytes(value: Any) -> Any:
    if isinstance(value, str) and (found := _SIZE.fullmatch(value.strip())):
        value = int(float(found[1]) * 1024 ** (1 + "KMG".index(found[2].upper())))
    if isinstance(value, int) and value >= 1 << 20:
        return value
    raise ValueError(f"expected at least 1MiB, with its unit, such as 512MiB or 4GiB, not {value!r}.")


Integer = Annotated[int, BeforeValidator(_not_bool)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_not_bool)]
Number = Annotated[float, BeforeValidator(_not_bool)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_not_bool)]
Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_not_bool)]
Bytes = Annotated[int, shorthand(_bytes, int | str)]
FilePath = Annotated[str, AfterValidator(_path)]
FileOrFunction = Annotated[FilePath, AfterValidator(_source)]
FunctionName = Annotated[FilePath, AfterValidator(_function)]
Names = Annotated[tuple[str, ...], listed(str)]
