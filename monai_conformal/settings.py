"""Settings that people type into YAML files, and messages for what they get wrong."""

import re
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
_CHARACTERS_PER_VALUE = 100

_Model = TypeVar("_Model", bound=BaseModel)


def as_word(value: object) -> object:
    return "_".join(value.lower().replace("-", " ").split()) if isinstance(value, str) else value


def _rate(value: object) -> float:
    text = str(value).strip().replace(",", ".")
    try:
        rate = float(Decimal(text.removesuffix("%")) / (100 if text.endswith("%") else 1))
    except (InvalidOperation, ArithmeticError):
        rate = 0
    if not 0 < rate < 1:
        raise ValueError(f"{value!r} is not a proportion above 0 and below 1. Write it like 0.05 or 5%")
    return rate


def _several(value: object) -> object:
    if isinstance(value, str) and re.search(r",\D", value):  # 0018,5101 is one value
        raise ValueError(
            'put several values in brackets, like [a, b]. Quote a value that contains a comma, like ["a, b"]'
        )
    return [value] if isinstance(value, str | int | float | Mapping) else value


def _located(path: Path, info: ValidationInfo) -> Path:
    return Path(info.context or "", path.expanduser())


LocatedPath = Annotated[Path, AfterValidator(_located)]  # in a file, it starts from the file's folder
AnyCase = BeforeValidator(as_word)
OneOrMore = BeforeValidator(_several)
Rate = Annotated[float, BeforeValidator(_rate)]


def _advice_for_key(key: str, known: list[str]) -> str:
    if re.fullmatch(r"\d+_?%?", key):
        return "Between { and } a comma ends a value, so write numbers without a comma, like 0.05 or 4000."
    if ":" in key:
        return "Put a space after the colon."
    if close := get_close_matches(key, known, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Check its indent. The keys here are {', '.join(known)}."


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
            key = str(as_word(typed))
            if key not in known:
                raise ValueError(f"unknown key {typed!r:.60}. {_advice_for_key(key, known)}")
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

    def scan_flow_scalar(self, style: str) -> yaml.ScalarToken:
        start = self.get_mark()
        try:
            return super().scan_flow_scalar(style)
        except (ValueError, OverflowError):
            raise yaml.MarkedYAMLError(
                problem="what follows \\U is not a valid character code", problem_mark=start
            ) from None

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        if getattr(event, "tag", None) not in (None, "tag:yaml.org,2002:str"):
            raise yaml.MarkedYAMLError(
                problem="YAML tags, which start with !, are not supported", problem_mark=event.start_mark
            )
        return super().compose_node(parent, index)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def read_yaml(path: Path | str, model: type[_Model]) -> _Model:
    return validated(load_yaml(path), model, path, Path(path).absolute().parent)


def load_yaml(path: Path | str) -> object:
    text = read_text(Path(path), MAX_MEGABYTES).replace("\xa0", " ")  # text copied from a page has no-break spaces
    try:
        _check_limits(text, path)
        data = yaml.load(text, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = f"{error.context} {error.problem}" if str(error.problem).startswith("but ") else error.problem
        advice = (
            "Indent with spaces, put a space after each colon, and put 'single quotes' around text with punctuation."
        )
        raise InputError(f"{path}{line}: {problem}. {advice}") from None
    except yaml.YAMLError:
        raise InputError(f"{path} contains control characters. Save it as plain text.") from None
    return {} if data is None else data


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
    elif error["type"] == "extra_forbidden":
        problem = "unknown key. Check its spelling and its indent"
    elif error["type"] == "too_long":
        problem = "has {actual_length} entries, and the limit is {max_length:,}".format(**error["ctx"])
    elif error["input"] is None:
        problem = "is empty. Fill it in, or remove it. A name such as null needs quotes"
    elif error["type"] in ("model_type", "dict_type"):
        dashes = ", and no dash in front" if isinstance(error["input"], list) else ""
        problem = f"expected lines of the form `key: value`, with a space after the colon{dashes}"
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
        if isinstance(event, yaml.AliasEvent):
            values += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = 1 + len(event.value) // _CHARACTERS_PER_VALUE
            values += sizes[event.anchor]
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
            values += 1
            sizes[event.anchor] = MAX_VALUES  # an alias to a collection from inside it has no end
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = values - start
        if len(opened) > MAX_DEPTH:
            raise InputError(f"{path} is nested past the limit of {MAX_DEPTH} levels. Check its brackets and indents.")
        if values > MAX_VALUES:
            raise InputError(
                f"{path} is past the limit of {MAX_VALUES:,} values once its YAML aliases are expanded. Shorten it."
            )
