"""The targets by which rules select layers: regular expressions and module classes."""

import re
from collections.abc import Sequence

from torch import nn

Target = str | re.Pattern[str] | type[nn.Module]
Targets = Target | Sequence[Target]


def as_list(targets: Targets) -> list[Target]:
    return list(targets) if isinstance(targets, list | tuple) else [targets]  # type: ignore[list-item]


def check_targets(targets: Targets) -> None:
    for target in as_list(targets):
        if isinstance(target, str):
            try:
                re.compile(target)
            except (re.error, OverflowError, RecursionError) as error:
                raise ValueError(
                    f"{target!r} is not a regular expression ({error}); '.*' means any text"
                ) from None
        elif not isinstance(target, re.Pattern) and not (
            isinstance(target, type) and issubclass(target, nn.Module)
        ):
            raise ValueError(
                f"a target is a regular expression or a module class, found {target!r}"
            )


def matches(target: Target, name: str, module: nn.Module) -> bool:
    """Return whether `target` selects a module. A compressed layer matches its original class."""
    if not isinstance(target, type):
        return re.search(target, name) is not None
    plain_class = getattr(module, "plain_class", type(None))
    return isinstance(module, target) or issubclass(plain_class, target)


def describe(target: Target) -> str:
    return target.__name__ if isinstance(target, type) else repr(target)
