"""What all options share: how one is declared, and how a mistake in one is reported."""

import difflib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from paceline.errors import OptionError


@dataclass(frozen=True)
class Flags:
    """An option's other spellings. Its own name is its keyword and, with dashes, its flag."""

    aliases: tuple[str, ...]
    """More flags and keywords. A long flag is a keyword too."""
    negations: tuple[str, ...]
    """Short flags that switch it off, beside `--no-NAME`."""
    variable: str | bool
    """What follows LLAMA_ARG_ in its variable: this text, its name in capitals, or no variable."""
    has_flag: bool
    """False for what makes sense only for a single request."""


def option(
    default: Any,
    description: str,
    aliases: str = "",
    *,
    negations: str = "",
    variable: str | bool = True,
    flag: bool = True,
    **limits: Any,
) -> Any:
    field = Field(default, description=description, **limits)
    field.metadata.append(Flags(tuple(aliases.split()), tuple(negations.split()), variable, flag))
    return field


def home_expanded(name: str | os.PathLike[str]) -> Path:
    # Path.expanduser raises for an unknown user, where this leaves the name alone.
    return Path(os.path.expanduser(name))  # noqa: PTH111


def _split_commas(value: Any) -> Any:
    items = value if isinstance(value, list | tuple) else [value]
    return [
        part
        for item in items
        for part in (
            filter(None, map(str.strip, item.split(","))) if isinstance(item, str) else [item]
        )
    ]


Name = Annotated[
    str, BeforeValidator(lambda name: os.fspath(name) if isinstance(name, os.PathLike) else name)
]
UserPath = Annotated[Path, AfterValidator(home_expanded)]
CommaSeparated = BeforeValidator(_split_commas)
Names = Annotated[tuple[str, ...], CommaSeparated]

SWITCH_WORDS = dict.fromkeys(("true", "1", "on", "enabled"), True) | dict.fromkeys(
    ("false", "0", "off", "disabled"), False
)


def _switch_as_word(value: Any) -> Any:
    is_on = SWITCH_WORDS.get(str(value).lower())
    return value if is_on is None else "on" if is_on else "off"


SwitchAsWord = BeforeValidator(_switch_as_word)


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @classmethod
    def flags(cls, name: str) -> Flags:
        return next(item for item in cls.model_fields[name].metadata if isinstance(item, Flags))

    @classmethod
    @cache
    def keywords(cls) -> Mapping[str, str]:
        """The option that each accepted keyword sets."""
        return {
            spelling.removeprefix("--").replace("-", "_"): name
            for name in cls.model_fields
            for spelling in (name, *cls.flags(name).aliases)
            if spelling.startswith("--") or not spelling.startswith("-")
        }

    @classmethod
    def parse(cls, keywords: Mapping[str, Any]) -> Self:
        """Check keywords as a user gave them. None leaves an option unset."""
        values: dict[str, Any] = {}
        spellings: dict[str, str] = {}
        for keyword, value in keywords.items():
            name = cls.keywords().get(keyword)
            if name is None:
                raise unknown_option(keyword, cls)
            if value is not None and values.setdefault(name, value) is not value:
                raise OptionError(f"The option {name} is given twice, once as {keyword}.")
            spellings[name] = keyword
        try:
            return cls(**values)
        except ValidationError as error:
            raise OptionError(_describe(error, values, spellings)) from None

    def given(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.model_fields_set}


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def as_flags(keywords: Mapping[str, Any]) -> Iterator[str]:
    """The words of a command line that gives these options."""
    for name, value in keywords.items():
        if isinstance(value, bool):
            yield flag_of(name if value else f"no_{name}")
            continue
        for each in value if isinstance(value, tuple | list) else [value]:
            if name.endswith("_scaled") and not isinstance(each, str):
                yield from (flag_of(name), "{}:{}".format(*each))
            elif isinstance(each, tuple | list):  # a flag with several values, which reads escapes
                yield from (flag_of(name), *(str(text).replace("\\", "\\\\") for text in each))
            else:
                yield from (flag_of(name), str(each))


def unknown_option(keyword: str, *kinds: type[Options]) -> OptionError:
    known = [spelling for kind in kinds for spelling in kind.keywords()]
    close = difflib.get_close_matches(keyword, known, n=1)
    return OptionError(
        f"Unknown option {keyword!r}" + (f"; did you mean {close[0]!r}?" if close else ".")
    )


def _describe(
    error: ValidationError, values: Mapping[str, Any], spellings: Mapping[str, str]
) -> str:
    problems = error.errors()
    location = problems[0]["loc"]
    # A union reports one problem for each of its members.
    wishes = dict.fromkeys(
        problem["msg"].removeprefix("Value error, ").replace("Input should", "it should", 1)
        for problem in problems
        if problem["loc"][:1] == location[:1]
    )
    reason = ", or ".join(wishes)
    if not location:
        return f"{reason}."
    name = str(location[0])
    given = values[name]
    if isinstance(given, tuple) and len(given) == 1:  # as a flag that may be repeated gives it
        given = given[0]
    return f"Invalid {spellings[name]} {given!r:.80}: {reason}."
