"""Work on a whole model: its modules, tied weights, blocks, batches and step count."""
