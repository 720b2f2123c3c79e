"""A list of recommended rules that can be written as a recipe file."""

import json
import os
from dataclasses import fields
from pathlib import Path
from typing import Any

from ..rules import Rule


class Recipe(list[Rule]):
    """Rules for `compress`."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a recipe that `compress` reads back: JSON if the name says so, or else YAML."""
        import yaml  # only now, as it is slow to import

        from ..rules.recipe import RECIPE_VERSION, RULE_TYPES

        types = {cls: name for name, cls in RULE_TYPES.items()}
        rules = [{"type": types[type(rule)], **_arguments_of(rule)} for rule in self]
        recipe = {"version": RECIPE_VERSION, "rules": rules}
        try:
            text = json.dumps(recipe, indent=2) + "\n"
        except TypeError as error:
            raise ValueError(
                f"{path}: only rules made of text and numbers can be saved ({error}); "
                "add the others to the file by hand."
            ) from None
        if Path(path).suffix.lower() != ".json":
            text = yaml.safe_dump(json.loads(text), sort_keys=False)
        Path(path).write_text(text, encoding="utf-8")


def _arguments_of(rule: Any) -> dict[str, Any]:
    """Return those that differ from their defaults, with the long list of targets last."""
    given = {f.name: v for f in fields(rule) if (v := getattr(rule, f.name)) != f.default}
    targets = given.pop("targets")
    return given | {"targets": targets}
