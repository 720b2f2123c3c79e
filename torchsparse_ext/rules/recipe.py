"""Rules from a dict, or from a JSON or YAML file. docs/file-format.md describes the format."""

import dataclasses
import difflib
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import yaml
from torch import nn

from ..pruning import CRITERIA, STRUCTURED
from ..utils.errors import check_count, located
from ..utils.text import parse_percentage, read_text
from . import KeepLayers, Prune, Quantize, QuantizeActivations, Rule
from .schedule import Schedule

RECIPE_VERSION = 1
RULE_TYPES: dict[str, type[Rule]] = {
    "prune": Prune,
    "quantize": Quantize,
    "quantize_activations": QuantizeActivations,
    "keep_layers": KeepLayers,
}

# Far above any real recipe. Values and their text are counted with YAML's aliases written out.
MAX_BYTES, MAX_DEPTH, MAX_VALUES, MAX_CHARACTERS = 1 << 20, 32, 1 << 16, 1 << 24
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} deep, or contains itself; flatten it"


def read_recipe(source: Any) -> list[Rule]:
    if not isinstance(source, str | os.PathLike):
        with located("recipe"):
            return _rules(source)
    with located(os.fspath(source)):
        try:
            is_json = os.fspath(source).lower().endswith(".json")
            return _rules(_parse(read_text(source, MAX_BYTES), is_json))
        except RecursionError:
            raise ValueError(_TOO_DEEP) from None


def _parse(text: str, is_json: bool) -> Any:
    """Parse as JSON, which allows tabs, or else as YAML. `is_json` picks the error to show."""
    try:
        return json.loads(text, object_pairs_hook=without_duplicates)
    except json.JSONDecodeError as error:
        hint = "; double each backslash" * ("escape" in error.msg)
        as_json = f"not JSON {_at_line(text, error.lineno)}: {error.msg.removesuffix(' at')}{hint}"
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = "; put a regular expression in single quotes" * ("escape" in str(error.problem))
        as_yaml = f"neither JSON nor YAML {_at_line(text, line)}: {error.problem}{hint}"
    except (yaml.YAMLError, OverflowError) as error:  # the latter for \U past all characters
        as_yaml = f"neither JSON nor YAML: {str(error).splitlines()[0]}"
    raise ValueError(as_json if is_json else as_yaml)


def _at_line(text: str, number: int) -> str:
    line = "".join(text.split("\n")[number - 1 : number])
    return f"at line {number}, {line.strip()[:80]!r}"


def _check_extent(recipe: Any) -> None:
    pending, count, characters = [(recipe, 0)], 0, 0
    while pending:
        value, depth = pending.pop()
        if depth > MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
        if isinstance(value, Mapping | list | tuple):
            _check_count(count := count + len(value))
            items = [*value, *value.values()] if isinstance(value, Mapping) else value
            pending += [(item, depth + 1) for item in items]
        elif isinstance(value, str | int):
            characters += len(value) if isinstance(value, str) else value.bit_length() // 3
            if characters > MAX_CHARACTERS:
                raise ValueError(f"it has more than {MAX_CHARACTERS:,} characters; shorten it")


def _check_count(values: int) -> None:
    if values > MAX_VALUES:
        raise ValueError(f"it has more than {MAX_VALUES:,} values; select layers by pattern")


def without_duplicates(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    mapping: dict[Any, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {key!r} is given twice; keep one")
        mapping[key] = value
    return mapping


_IMPLIED = (":bool", ":null", ":merge")


class _Loader(yaml.SafeLoader):
    """A YAML loader that makes only JSON's types, and reads numbers as YAML 1.2 does.

    In 1.1, the pattern 2:4 is 124, and 1e-1 is text.
    """

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [(tag, regex) for tag, regex in resolvers if tag.endswith(_IMPLIED)]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    yaml_constructors: ClassVar[dict[Any, Any]] = {
        tag: construct
        for tag, construct in yaml.SafeLoader.yaml_constructors.items()
        if tag is None or tag.endswith((":null", ":str", ":seq", ":map"))
    }

    _entries = _values = _depth = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        """Stop at the size limits, since PyYAML would take many seconds to read to the end."""
        self._values += index is not None  # a key has none
        _check_count(self._values)
        if self._depth > MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def construct_bool(self, node: yaml.ScalarNode) -> bool:
        if (text := self.construct_scalar(node).lower()) not in self.bool_values:
            raise ValueError(f"{text!r} is neither true nor false")
        return self.bool_values[text]

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        pairs = node.value if isinstance(node, yaml.MappingNode) else []
        without_duplicates((k.value, None) for k, _ in pairs if isinstance(k, yaml.ScalarNode))
        return super().construct_mapping(node, deep)

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        """Count the entries that `<<` copies, since a chain of merges can double them each time."""
        super().flatten_mapping(node)
        self._entries += len(node.value)
        _check_count(self._entries)


def _add_numbers(cls: type, regex: str) -> None:
    def construct(loader: _Loader, node: Any) -> Any:
        return cls(loader.construct_scalar(node))

    tag = f"tag:yaml.org,2002:{cls.__name__}"
    _Loader.add_implicit_resolver(tag, re.compile(regex), "-+.0123456789")
    _Loader.add_constructor(tag, construct)


_add_numbers(int, r"[-+]?(0|[1-9](_?\d)*)$")
_add_numbers(float, r"[-+]?(\d+\.\d*|\.\d+|\d+(?=[eE]))([eE][-+]?\d+)?$")
_Loader.add_constructor("tag:yaml.org,2002:bool", _Loader.construct_bool)


def _rules(recipe: Any) -> list[Rule]:
    _check_extent(recipe)
    if isinstance(recipe, Mapping):
        fields = _known(recipe, ["version", "rules"])
        if (version := fields.get("version", RECIPE_VERSION)) != RECIPE_VERSION:
            check_count("version", version)
            raise ValueError(
                f"version {version} is not one that this release reads "
                f"({RECIPE_VERSION}); upgrade torchsparse-ext"
            )
        recipe = fields.get("rules")
    if not isinstance(recipe, list | tuple) or not recipe:
        raise ValueError(
            "it needs a list of at least one rule, such as rules: [{type: prune, ...}]"
        )
    rules = []
    for index, entry in enumerate(recipe):
        with located(f"rules[{index}]"):
            rules.append(entry if isinstance(entry, Rule) else _typed("a rule", RULE_TYPES, entry))
    return rules


def _typed(what: str, types: Mapping[str, type], entry: Any) -> Any:
    fields = _lowered(entry) if isinstance(entry, Mapping) else {}
    if (cls := types.get(str(name := fields.pop("type", None)).lower())) is None:
        found = entry if name is None else name
        raise ValueError(f"{what} needs a type, one of {', '.join(types)}; found {found!r}")
    return _build(cls, fields)


def _build(cls: Any, entry: Mapping[str, Any]) -> Any:
    """Construct the dataclass `cls` from a mapping of its arguments."""
    declared = dataclasses.fields(cls)
    arguments = _known(entry, [field.name for field in declared])
    for field in declared:
        if field.default is dataclasses.MISSING and field.name not in arguments:
            raise ValueError(f"the key '{field.name}' is missing")
    return cls(**{name: _value(name, value) for name, value in arguments.items()})


def _lowered(entry: Mapping[Any, Any]) -> dict[str, Any]:
    return without_duplicates((str(key).lower(), value) for key, value in entry.items())


def _known(entry: Mapping[Any, Any], names: Sequence[str]) -> dict[str, Any]:
    fields = _lowered(entry)
    for key in fields:
        if key not in names:
            close = difflib.get_close_matches(key, names, 1)
            remedy = f"did you mean '{close[0]}'?" if close else f"use {', '.join(names)}"
            raise ValueError(f"unknown key '{key}'; {remedy}")
    return fields


def _value(name: str, value: Any) -> Any:
    if name in ("criterion", "pattern") and isinstance(value, Mapping):
        types = CRITERIA if name == "criterion" else STRUCTURED
        return _typed(f"a {name} with options", types, value)
    if name in ("grid", "rounding") and isinstance(value, Mapping):
        return {key: _value(key, item) for key, item in _lowered(value).items()}
    if name in ("targets", "exclude", "dependents"):
        return [_target(item) for item in value] if isinstance(value, list) else _target(value)
    if name == "schedule" and isinstance(value, Mapping):
        return _build(Schedule, value)
    if isinstance(value, float) and value > 1 and value.is_integer():
        return int(value)  # 1e3 steps; no share is above 1
    if not isinstance(value, str):
        return value
    if (share := parse_percentage(value)) is not None:
        return share
    return {"none": None, "true": True, "false": False}.get(value.lower(), value.lower())


def _target(target: Any) -> Any:
    """Read a target: a regular expression, or {class: Linear} for a class of torch.nn."""
    if not isinstance(target, Mapping):
        return target
    name = str(_known(target, ["class"]).get("class"))
    classes = {key.lower(): cls for key, cls in vars(nn).items() if isinstance(cls, type)}
    if (cls := classes.get(name.lower().removeprefix("torch.").removeprefix("nn."))) is None:
        raise ValueError(f"torch.nn has no class {name!r}; select other layers by name")
    return cls
