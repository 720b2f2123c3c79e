import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

# With no GPU the Triton kernels run in its interpreter. Triton reads this when it is imported,
# which even building an optimizer brings about.
if torch.cuda.device_count() == 0:
    os.environ.setdefault("TRITON_INTERPRET", "1")

# The suite draws the same examples in every run. `make fuzz` draws many more, and new ones.
_UNTIMED = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("suite", max_examples=150, derandomize=True, **_UNTIMED)
settings.register_profile(
    "fuzz", max_examples=2500, derandomize=False, phases=[Phase.generate], **_UNTIMED
)
settings.load_profile("suite")


def pytest_addoption(parser):
    parser.addoption("--huge", action="store_true", help="run the tests that need 10 GB of memory")
    parser.addoption(
        "--runtimes", action="store_true", help="run exports in llama.cpp and OpenVINO"
    )


@pytest.fixture(autouse=True, scope="session")
def fallback_warning():
    """Given first, or it would fall to whichever test ran first, which may forbid warnings."""
    from torchsparse_ext.backends.native import extension

    if extension.FAILURE:
        extension.warn_once()


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
