import pytest


@pytest.fixture(autouse=True, scope="session")
def only_if_asked(request):
    if not request.config.getoption("runtimes"):
        pytest.skip("needs llama.cpp and OpenVINO; run `make test-runtimes`")
