import functools
import gc
import os
import secrets
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from mcpipe import Client
from tests.processes import ORDINARY_EXIT

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

LEGACY, MODERN = "2025-11-25", "2026-07-28"


def pytest_configure():
    _let_children_hear_signals()
    folders = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))


def _let_children_hear_signals():
    """Under `nohup` or in a background job, the servers that tests start would ignore signals.

    A child process inherits an ignored signal, but not a handler that does nothing.
    """
    for number in signal.Signals:
        if number.name in ("SIGHUP", "SIGINT") and signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector off the peers' libraries and the tests, which all stay anyway.

    Walking them takes a quarter of the time to collect the tests, and later stalls a test.
    """
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(10_000, 10, 0)  # As under `server.run()`.
        gc.enable()


@pytest.fixture(autouse=True)
def token_file(tmp_path_factory, monkeypatch):
    """No test reads or writes the sign-ins of whoever runs it."""
    path = tmp_path_factory.getbasetemp() / "sign-ins" / secrets.token_hex(8) / "tokens.json"
    monkeypatch.setenv("MCPIPE_TOKEN_FILE", str(path))
    return path


@pytest.fixture
def ordinary_exit(monkeypatch):
    """The processes that a test starts skip nothing as they end."""
    for name, value in ORDINARY_EXIT.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(params=[LEGACY, MODERN], ids=["legacy", "modern"])
def era(request):
    return request.param


@pytest.fixture
def connect(era):
    """`Client`, once for each era."""
    return functools.partial(Client, protocol_version=era)
