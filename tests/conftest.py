import pyro
import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--device", help="run the tests on this device, such as cuda")


def pytest_configure(config):
    torch.set_default_device(config.getoption("--device"))  # For the modules' own constants.


@pytest.fixture(autouse=True)
def default_device(request):
    """Tests that take ``device`` place their data themselves, and those marked ``cpu`` stay."""
    stays = "device" in request.fixturenames or request.node.get_closest_marker("cpu")
    torch.set_default_device(None if stays else request.config.getoption("--device"))


@pytest.fixture(autouse=True)
def clean_slate():
    pyro.clear_param_store()
    pyro.set_rng_seed(0)


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)
