import pytest
import torch

from .harness import Comparison, describe_machine


@pytest.fixture
def compare(benchmark):
    """Provide a `Comparison`. Benchmarks start with one thread and a fixed seed."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield Comparison(benchmark)
    torch.set_num_threads(threads)


def pytest_benchmark_update_machine_info(config, machine_info):
    machine_info["summary"] = describe_machine(machine_info["cpu"].get("brand_raw", "unknown"))
