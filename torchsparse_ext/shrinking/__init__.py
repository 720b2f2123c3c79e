"""Changes to a model's shape: which layers must lose units together, shrinking, and depth."""
