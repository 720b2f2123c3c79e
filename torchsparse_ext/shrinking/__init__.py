"""Makes a model narrower or shallower, and finds the layers that must shrink together."""
