import os

import pytest
import torch

# With no GPU the Triton kernels run in its interpreter. Triton reads this when it is imported,
# which even building an optimizer brings about.
if torch.cuda.device_count() == 0:
    os.environ.setdefault("TRITON_INTERPRET", "1")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
