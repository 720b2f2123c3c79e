"""The implementations behind the ops, and the choice between them.

A backend is a package with `find(op, device)`, which returns its function for that op or None, and
`describe()`. Functions of one name take the same, already checked, arguments in every backend.
"""

from .dispatch import backend_for, backend_info, plan, run, use_backend

__all__ = ["backend_for", "backend_info", "plan", "run", "use_backend"]
