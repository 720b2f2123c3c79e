"""Counts the calls to training layers that `torch.compile` traces, as they leave no other mark."""

_compilations = [0]


def times_compiled() -> int:
    """Return how often `torch.compile` has traced a call to any training layer."""
    return _compilations[0]


def count_compilation() -> bool:
    _compilations[0] += 1
    return True


# As `torch.compiler.assume_constant_result` does, without importing the compiler: it runs the
# function while it traces, and leaves it out of the graph.
count_compilation._dynamo_marked_constant = True  # type: ignore[attr-defined]
