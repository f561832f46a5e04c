"""Settings that people type into YAML files, and messages for what they get wrong."""

from collections.abc import Mapping
from decimal import Decimal, InvalidOperation
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, TypeVar

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from pydantic_core import ErrorDetails

from monai_conformal.errors import InputError
from monai_conformal.files import read_text

MAX_MEGABYTES = 1
MAX_DEPTH = 20
MAX_VALUES = 50_000

_Model = TypeVar("_Model", bound=BaseModel)


def _word(value: object) -> object:
    return "_".join(value.lower().replace("-", " ").split()) if isinstance(value, str) else value


def _rate(value: object) -> float:
    text = str(value).strip().replace(",", ".")
    try:
        rate = float(Decimal(text.removesuffix("%")) / (100 if text.endswith("%") else 1))
    except (InvalidOperation, ArithmeticError):
        rate = 0
    if not 0 < rate < 1:
        raise ValueError(f"{value!r} is not a share above 0 and below 1. Write it like 0.05 or 5%")
    return rate


def _located(path: Path, info: ValidationInfo) -> Path:
    return Path(info.context or "", path.expanduser())


LocatedPath = Annotated[Path, AfterValidator(_located)]  # in a file, it starts from the file's folder
AnyCase = BeforeValidator(_word)
OneOrMore = BeforeValidator(lambda value: [value] if isinstance(value, str | int | float | Mapping) else value)
Rate = Annotated[float, BeforeValidator(_rate)]


class Settings(BaseModel):
    """Keys may be in any letter case. One without a value counts as absent, and an unknown one is an error."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", coerce_numbers_to_str=True, str_strip_whitespace=True, allow_inf_nan=False
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        known = [field.alias or name for name, field in cls.model_fields.items()]
        values = {}
        for typed, value in data.items():
            key = str(_word(typed))
            if key not in known:
                close = get_close_matches(key, known, n=1)
                cure = f"Did you mean {close[0]!r}?" if close else f"The keys here are {', '.join(known)}."
                raise ValueError(f"unknown key {typed!r}. {cure}")
            if key in values:
                raise ValueError(f"{key!r} is given twice. Keep one")
            values[key] = value
        return {key: value for key, value in values.items() if value is not None}


class _TextLoader(yaml.SafeLoader):
    """Leaves values as text, since only the key's type can tell a class named `no` from false."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def read_yaml(path: Path | str, model: type[_Model]) -> _Model:
    text = read_text(Path(path), MAX_MEGABYTES).replace("\xa0", " ")  # text copied from a page has no-break spaces
    try:
        _check_limits(text, path)
        data = yaml.load(text, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        cure = "Indent with spaces, put a space after each colon, and quote text that holds punctuation."
        raise InputError(f"{path}{line}: {error.problem}. {cure}") from None
    except yaml.YAMLError:
        raise InputError(f"{path} holds control characters. Save it as plain text.") from None
    return validated({} if data is None else data, model, path, Path(path).absolute().parent)


def validated(data: object, model: type[_Model], source: object, folder: Path | None = None) -> _Model:
    try:
        return model.model_validate(data, context=folder)
    except ValidationError as error:
        raise InputError(f"{source}: {_explained(error.errors()[0])}") from None


def _explained(error: ErrorDetails) -> str:
    key = ".".join(str(part + 1 if isinstance(part, int) else part) for part in error["loc"])
    if error["type"] == "missing":
        return f"{key} is missing. Add it."
    if error["type"] == "value_error":
        problem = error["msg"].removeprefix("Value error, ")
    elif error["type"] in ("model_type", "dict_type"):
        problem = "expected lines of the form `key: value`, with a space after the colon"
    else:
        given = f", not {error['input']!r:.60}" if isinstance(error["input"], str | int | float) else ""
        problem = error["msg"].replace("Input should", "should").replace("tuple", "list").split(", unable")[0] + given
    return f"{key}{': ' if key else ''}{problem}{'' if problem.endswith(('.', '?')) else '.'}"


def _check_limits(text: str, path: object) -> None:
    """Count the values as they will be once aliases are filled in, before anything is built."""
    values = 0
    opened: list[tuple[str | None, int]] = []
    sizes: dict[str | None, int] = {}
    for event in yaml.parse(text, _TextLoader):
        values += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
            sizes[event.anchor] = MAX_VALUES  # an alias to a collection from inside it has no end
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = values - start
        if len(opened) > MAX_DEPTH or values > MAX_VALUES:
            raise InputError(f"{path} is past the limit of {MAX_DEPTH} levels or {MAX_VALUES:,} values with aliases.")
