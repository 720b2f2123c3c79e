import pytest

import torchsparse_ext as tsx


@pytest.fixture(autouse=True)
def needs_the_extension():
    if tsx.backend_info()["cpu"] != "native":
        pytest.skip("fused blocks need the native backend")
