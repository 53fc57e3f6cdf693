"""A server can always be stopped, and says when its handlers are stuck."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.processes import MCPIPE, ROOT
from tests.serving.hosting import SHOP, Shop, call, call_of, until, web
from tests.serving.raw import Raw
from tests.wire import PATIENCE

pytestmark = pytest.mark.slow


def assert_names_the_handler(log):
    assert "event loop is blocked in block (" in log and "shop.py, line" in log


@contextlib.contextmanager
def blocked(folder, host, how="sleep", workers=1, drain_timeout=0.2):
    shop = Shop(folder, limits={"drain_timeout": drain_timeout})
    try:
        with shop.run(host, workers=workers), Raw(shop.url) as client:
            client.call("block", how=how)
            until(lambda: shop.noted("blocking"))
            yield shop
    finally:
        for pid in shop.noted("child"):  # No tear-down has ended it.
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


@pytest.mark.parametrize(
    ("host", "workers", "how", "number"),
    [
        ("asyncio", 1, "sleep", signal.SIGTERM),
        ("trio", 1, "sleep", signal.SIGINT),
        ("uvicorn", 1, "sleep", signal.SIGTERM),
        ("trio", 2, "sleep", signal.SIGTERM),
        ("asyncio", 1, "c", signal.SIGINT),
        ("uvicorn", 1, "c", signal.SIGHUP),
    ],
)
def test_a_blocked_loop_exits_and_names_the_handler(tmp_path, host, workers, how, number):
    with blocked(tmp_path, host, how, workers) as shop:
        shop.process.send_signal(number)
        assert shop.process.wait(PATIENCE / 2) == 1
        assert_names_the_handler(shop.log)
        assert not any(map(psutil.pid_exists, shop.noted("up")))


@pytest.mark.parametrize("workers", [1, 2])
def test_a_second_signal_does_not_wait_for_a_blocked_loop(tmp_path, workers):
    with blocked(tmp_path, "asyncio", workers=workers, drain_timeout=600) as shop:
        shop.process.terminate()
        until(lambda: "is blocked" in shop.log)
        assert shop.process.poll() is None
        shop.process.terminate()
        assert shop.process.wait(PATIENCE / 2) == 1


ON_LINUX = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux signals a parent's death")


@pytest.mark.parametrize("how", ["sleep", pytest.param("regex", marks=ON_LINUX)])
def test_a_blocked_worker_does_not_outlive_a_killed_supervisor(tmp_path, how):
    with blocked(tmp_path, "uvicorn", how, workers=2) as shop:
        worker = psutil.Process(shop.noted("blocking")[0])
        shop.process.kill()

        def has_ended():
            with contextlib.suppress(psutil.NoSuchProcess):
                return worker.status() == psutil.STATUS_ZOMBIE
            return True

        until(has_ended)


def test_the_workers_of_a_killed_supervisor_finish_their_calls_and_tidy_up(tmp_path):
    with Shop(tmp_path).run("trio", workers=2) as shop, Raw(shop.url) as client:
        folder = call(shop.url, "claims_folder")
        client.call("slow")
        until(lambda: shop.noted("running"))
        assert os.path.isdir(folder)
        shop.process.kill()
        time.sleep(0.3)
        shop.release()
        client.read(b"finished")
        until(lambda: len(shop.noted("down")) == 2 and not os.path.exists(folder))


def test_a_handler_that_keeps_the_gil_is_ended_too(tmp_path):
    with blocked(tmp_path, "trio", "regex") as shop:
        shop.process.terminate()
        assert shop.process.wait(PATIENCE / 2) == 1
        assert "in block" in shop.log


@pytest.mark.parametrize(
    ("runtime", "number"), [("trio", signal.SIGINT), ("asyncio", signal.SIGTERM)]
)
def test_a_blocked_loop_on_stdio(tmp_path, runtime, number):
    shop = Shop(tmp_path, start="plainly", runtime=runtime, limits={"drain_timeout": 0.2})
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([*MCPIPE, "run", SHOP], env=shop.env, cwd=ROOT, **pipes) as process:
        process.stdin.write(call_of("block", how="sleep")[1] + b"\n")
        until(lambda: shop.noted("blocking"))
        process.send_signal(number)
        assert process.wait(PATIENCE / 2) == 1
        assert_names_the_handler(process.stderr.read().decode())


def test_a_forked_childs_signal_is_not_taken_for_the_servers(tmp_path):
    with Shop(tmp_path).run("trio") as shop, Raw(shop.url) as client:
        call(shop.url, "kit_add", a=1, b=1)
        client.call("fork")
        client.read(b"result")
        time.sleep(0.5)
        client.call("block", how="sleep")
        until(lambda: shop.noted("blocking"))
        time.sleep(1.5)
        assert "cannot stop" not in shop.log
        os.kill(shop.noted("child")[0], signal.SIGKILL)
        shop.process.kill()


@pytest.mark.parametrize("workers", [1, 2])
def test_sighup_stops_a_server_cleanly(tmp_path, host, workers):
    with Shop(tmp_path).run(host, workers=workers) as shop, Raw(shop.url) as client:
        client.call("slow")
        until(lambda: shop.noted("running"))
        shop.process.send_signal(signal.SIGHUP)
        shop.release()
        client.read(b"finished")
        assert shop.process.wait(PATIENCE) == 0
    shop.assert_torn_down()


def test_under_nohup_sighup_stays_ignored(tmp_path):
    shop = Shop(tmp_path)
    command = ["sh", "-c", 'trap "" HUP; exec "$@"', "sh", *shop.command("--workers", "2")]
    with shop.running(command, workers=2):
        os.killpg(shop.process.pid, signal.SIGHUP)
        time.sleep(0.5)
        assert call(shop.url, "kit_add", a=1, b=1) == "2"
        assert shop.noted("down") == []


def test_forty_stuck_sync_handlers_are_logged_and_the_server_is_not_ready(tmp_path, host):
    shop = Shop(tmp_path, limits={"stuck_thread_timeout": 0.4})
    with shop.run(host), web() as http, contextlib.ExitStack() as stack:

        def stick(total):
            for _ in range(total - len(shop.noted("stuck"))):
                stack.enter_context(Raw(shop.url)).call("stick")
            until(lambda: len(shop.noted("stuck")) == total)

        def readiness():
            return http.get(shop.url.replace("/mcp", "/readyz")).status_code

        stick(39)
        time.sleep(0.6)
        assert readiness() == 200
        stick(40)
        stack.close()  # That cancels the calls, but not their threads.
        until(lambda: readiness() == 503 and "stuck_thread_timeout" in shop.log)
        assert "all 40 threads" in shop.log and shop.log.count("max_threads") == 1
        assert re.search(r"[34]\d in stick \(", shop.log)  # A few may be on the loop's other line.
        shop.release()
        until(lambda: readiness() == 200)
