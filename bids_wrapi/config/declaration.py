"""How an option is declared, and how msgspec validates its values against its annotation."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, Literal, get_args, get_origin

import msgspec

from bids_wrapi.config import values

# The attributes of `Option` that follow from its value type, unless it declares others.
_SYNTAXES: dict[Any, dict[str, Any]] = {
    Path: {"metavar": "FILE", "parse": values.parse_path},
    values.FeatureSpec: {"metavar": "NAME:SPEC", "parse": values.parse_feature},
    values.ConfoundSpec: {"metavar": "VAR", "parse": values.parse_confound},
    values.ColumnValue: {"metavar": "[VAR=]V", "parse": values.parse_column_value},
    values.Selection: {"metavar": "VAR=V[,V...]", "parse": values.parse_selection},
}


@dataclass(frozen=True)
class Option:
    """One option of the command line, the config file and the Python API.

    Attributes
    ----------
    value_type
        The type of a single value: bool, a Literal, a type annotated with `msgspec.Meta`
        constraints, or the return type of `parse`.
    is_list
        Whether the option takes several values.
    help, metavar
        The description and the placeholder in --help. An empty `metavar` lists `choices`.
    parse
        The parser of a syntax that msgspec cannot validate.
    choices
        The documented keywords. An option that is resolved in a registry also accepts others.
    aliases
        Further command-line flags.
    affects_results
        False if the option only controls how or where the computation runs.
    """

    value_type: Any
    is_list: bool
    help: str
    metavar: str = ""
    parse: Callable[[str], Any] | None = None
    choices: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()
    affects_results: bool = True

    @property
    def constraints(self) -> tuple[Any, msgspec.Meta]:
        """The type of `value_type` without its annotation, and its bounds or description."""
        is_annotated = get_origin(self.value_type) is Annotated
        return get_args(self.value_type) if is_annotated else (self.value_type, msgspec.Meta())

    def convert(self, text: str) -> Any:
        """Convert the text of one value to `value_type`, with `parse` if there is one.

        Without `parse`, choices and Booleans are case-insensitive: their text is lowercased first.
        Invalid text raises ValueError, whose message describes the expected value.
        """
        if self.parse:
            return self.parse(text)
        base_type, meta = self.constraints
        if self.choices or base_type is bool:
            text = text.lower()
        try:
            # msgspec reads numbers only in JSON syntax, which excludes .5 and 007.
            value = base_type(text) if base_type in (int, float) else text
            return msgspec.convert(value, self.value_type, strict=False)
        except (ValueError, msgspec.ValidationError) as error:
            raise ValueError(self._describe_expected_value(base_type, meta)) from error

    def _describe_expected_value(self, base_type: Any, meta: msgspec.Meta) -> str:
        if base_type is int:
            return f"an integer from {meta.ge} to {meta.le:,}"
        if base_type is float:
            return f"a number from {meta.ge:g} to {meta.le:g}"
        return meta.description or "one of " + ", ".join(self.choices or ("true", "false"))


def declare_option(default: Any, help: str, **attributes: Any) -> Any:
    """Return a dataclass field that `collect_options` turns into an `Option`.

    Parameters
    ----------
    default
        The field's default.
    help, **attributes
        See `Option`. `metavar`, `parse` and `choices` default to those of the field's type.
    """
    return field(default=default, metadata={"help": help, **attributes})


def collect_options(settings_class: Any) -> dict[str, Option]:
    """Return the declared options of a dataclass, by field name.

    Parameters
    ----------
    settings_class
        A dataclass whose option fields are annotated `T`, `T | None` or `tuple[T, ...]`.
    """
    options = {}
    for entry in fields(settings_class):
        is_list = get_origin(entry.type) is tuple
        type_arguments = get_args(entry.type)
        value_type = type_arguments[0] if is_list or NoneType in type_arguments else entry.type
        choices = get_args(value_type) if get_origin(value_type) is Literal else ()
        if entry.metadata:
            attributes = {"choices": choices, **_SYNTAXES.get(value_type, {}), **entry.metadata}
            options[entry.name] = Option(value_type, is_list, **attributes)
    return options
