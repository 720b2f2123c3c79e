"""Mock accelerators for a CPU build of torch, which keep a real one's rules but not its speed.

    python -m pytest -p tests.gpu.mock.cuda ...    two CUDA devices, with Triton interpreted
    python -m pytest -p tests.gpu.mock.mps ...     one of Apple's

A process keeps its mock until it ends, so `make test` runs these in processes of their own.
"""
