"""The GPU kernels beside torch's. `--benchmark-disable` with no GPU rehearses them, tiny."""
