"""Tables of classes by name, through which recipes and files refer to them."""

from collections.abc import Container, Mapping
from dataclasses import asdict
from typing import Any, TypeVar

Item = TypeVar("Item")
Class = TypeVar("Class", bound=type)


class Registry(dict[str, type[Item]]):
    """Maps names to the classes of one concept, such as grids. Each class has a `name`."""

    def __init__(self, concept: str, base: type) -> None:
        self.concept, self.base = concept, base

    def register(self, cls: Class) -> Class:
        """Add `cls` under its `name`. Use this as a class decorator."""
        name = vars(cls).get("name")
        if not isinstance(name, str) or name != name.lower() or name in self:
            raise ValueError(
                f"{cls.__name__} needs a lower-case `name` that no other {self.concept} has, "
                f"found {name!r}."
            )
        self[name] = cls
        return cls

    def find(self, name: Any) -> type[Item]:
        """Return the class called `name`, or raise a ValueError that lists the choices."""
        if not isinstance(name, str) or name.lower() not in self:
            raise ValueError(
                f"unknown {self.concept} {name!r}; choose from {', '.join(self)}, or first import "
                "the code that registers it"
            )
        return self[name.lower()]

    def parse(self, description: Any, **defaults: Any) -> Item:
        """Return an instance, given one, its name, or a mapping of `type` and its options."""
        if isinstance(description, self.base):
            return description  # type: ignore[return-value]
        options = dict(description) if isinstance(description, Mapping) else {"type": description}
        cls = self.find(name := options.pop("type", None))
        try:
            return cls(**defaults | options)
        except TypeError:
            raise ValueError(
                f"{self.concept} {name!r} does not take the options {options}"
            ) from None

    def name_of(self, item: Any) -> str:
        """Return the name of the class of `item`, or its import path if it is not registered.

        A subclass inherits `name`, and under that name it would be read back as its base class.
        """
        cls, name = type(item), getattr(item, "name", "")
        return name if self.get(name) is cls else f"{cls.__module__}.{cls.__qualname__}"

    def describe(self, item: Any, omit: Container[str] = ()) -> str | dict[str, Any]:
        """Return what `parse` rebuilds the dataclass `item` from: a name, with any options."""
        options = {key: value for key, value in asdict(item).items() if key not in omit}
        return {"type": self.name_of(item), **options} if options else self.name_of(item)

    def check_registered(self, item: Any) -> None:
        """Raise a ValueError unless a file that names `item` would be read back as its class."""
        if self.name_of(item) not in self:
            raise ValueError(
                f"its {self.concept} {type(item).__name__} is not registered, so no file can name "
                "it; give the class a `name` of its own, and register it"
            )

    def check_saveable(self, item: Any) -> None:
        """Raise a ValueError unless `parse` rebuilds `item`, options included, from `describe`."""
        self.check_registered(item)
        rebuilt = vars(self.parse(self.describe(item)))
        if repr(rebuilt) != repr({name: vars(item).get(name) for name in rebuilt}):
            raise ValueError(
                f"its {self.concept} {type(item).__name__} has options that a file would lose; "
                "make each of them a dataclass field"
            )
