import pytest

from mcpipe import Proxy, Server
from tests.conftest import LEGACY, MODERN


@pytest.fixture(params=[LEGACY, MODERN], ids=["legacy-backend", "modern-backend"])
def backend_era(request):
    return request.param


@pytest.fixture
def backend(backend_era):
    return Server("backend", instructions="Be brief.", protocol_versions=[backend_era], page_size=2)


@pytest.fixture
def gateway(backend):
    server = Server("gateway")
    server.mount(Proxy(backend, name="far"), prefix="far")
    return server
