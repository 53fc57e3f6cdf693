"""The pytest plugin: two fixtures, and async tests that need no configuration."""

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pytest

from mcpipe.protocol import versions

if TYPE_CHECKING:
    from mcpipe.testing import TestClient


@pytest.fixture(params=[versions.LEGACY[0], versions.MODERN[0]], ids=["legacy", "modern"])
def mcp_era(request: pytest.FixtureRequest) -> str:
    """The newest protocol version of each era in turn."""
    return str(request.param)


@pytest.fixture
def mcp_client(mcp_era: str) -> Callable[..., "TestClient"]:
    """`mcpipe.testing.TestClient`, once for each era."""
    from mcpipe.testing import TestClient

    return functools.partial(TestClient, protocol_version=mcp_era)


def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    """Run on trio an async test that uses mcpipe, if no other plugin has taken it."""
    test: Any = pyfuncitem.obj
    has_era = "mcp_era" in pyfuncitem.fixturenames
    if has_era and type(pyfuncitem).__module__.startswith("pytest_asyncio"):
        test = test.__wrapped__  # In its auto mode, that plugin takes every async test.
    if not inspect.iscoroutinefunction(test) or not (has_era or _uses_mcpipe(test)):
        return None
    import trio

    wanted = inspect.signature(test).parameters
    given = {name: value for name, value in pyfuncitem.funcargs.items() if name in wanted}
    trio.run(functools.partial(test, **given))
    return True


def _uses_mcpipe(test: Callable[..., Any]) -> bool:
    homes = (inspect.getmodule(value) for value in inspect.unwrap(test).__globals__.values())
    return any(home and home.__name__.partition(".")[0] == "mcpipe" for home in homes)
