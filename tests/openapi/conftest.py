import sys

import pytest

from tests.processes import free_port, listening


def serve_shop():
    port = free_port()
    command = [sys.executable, "-m", "uvicorn", "tests.openapi.shop:app", "--port", str(port)]
    with listening([*command, "--log-level", "error", "--http", "h11"], port):
        yield f"http://127.0.0.1:{port}"


shop = pytest.fixture(serve_shop, scope="package", name="shop")
elsewhere = pytest.fixture(serve_shop, scope="package", name="elsewhere")
