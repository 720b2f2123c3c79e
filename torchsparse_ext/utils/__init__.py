"""Small tools that import nothing else from this package."""
