"""Commands for a machine with a GPU. They are not part of the package."""
