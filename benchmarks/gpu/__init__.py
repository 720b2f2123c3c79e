"""Benchmarks of the GPU kernels. With no GPU, `--benchmark-disable` does a tiny dry run."""
