"""Two replicas behind a round-robin nginx, while Redis and each replica are restarted in turn."""

import contextlib
import math
import shutil

import trio

from benchmarks.processes import free_port
from benchmarks.soak.load import Lab, Load, Process
from benchmarks.soak.wires import LEGACY, MODERN, Caller, Http, Miss

_CALLERS = 8  # Of each era.
_REDIS_DOWN_SECONDS = 1
_NGINX = """
daemon off;
master_process off;
pid nginx.pid;
events {}
http {
    access_log off;
    client_body_temp_path body; proxy_temp_path proxy;
    fastcgi_temp_path fastcgi; uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    upstream soak { server 127.0.0.1:%d max_fails=0; server 127.0.0.1:%d max_fails=0; }
    map $http_upgrade $connection_upgrade { default upgrade; "" close; }
    server {
        listen 127.0.0.1:%d;
        location / {
            proxy_pass http://soak;
            proxy_http_version 1.1;
            proxy_set_header Host $http_host;
            proxy_set_header X-Forwarded-Host $http_host;
            proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;
            proxy_set_header Upgrade $http_upgrade;
            proxy_set_header Connection $connection_upgrade;
        }
    }
}
"""


class _Load(Load):
    async def close(self, caller: Caller) -> None:
        with contextlib.suppress(Miss):  # DELETE is refused while Redis is down.
            await super().close(caller)


async def run(worker_class: str, rounds: int, calls: int) -> None:
    with Lab(worker_class) as lab:
        redis = lab.run(
            "redis-server",
            "--bind",
            "127.0.0.1",
            "--port",
            "PORT",
            "--save",
            "",
            "--logfile",
            "redis.log",
        )
        flags = ("--redis", f"redis://127.0.0.1:{redis.port}", "--trust-proxy", "127.0.0.1")
        replicas, port = [lab.serve(*flags) for _ in range(2)], free_port()
        (lab.folder / "nginx.conf").write_text(_NGINX % (*(each.port for each in replicas), port))
        nginx = shutil.which("nginx") or "/usr/sbin/nginx"
        lab.run(nginx, "-p", str(lab.folder), "-c", "nginx.conf", "-e", "nginx.log", port=port)
        load = _Load(lab, math.inf)
        async with trio.open_nursery() as nursery:
            for user, era in enumerate((LEGACY, MODERN) * _CALLERS):
                nursery.start_soon(load.keep_calling, Http, era, port, user)
            for process in [redis, *replicas] * rounds + [None]:
                enough = load.started + calls
                while load.started < enough and nursery.child_tasks:
                    await trio.sleep(0.05)
                if process:
                    await _restart(process, load, crash=process is redis)
            load.limit = 0
        load.verify()
        print(f"Redis was killed, and each replica restarted, {rounds} times meanwhile")
        print(f"{Http.resent} requests met a replica as it stopped, got a 502, and were sent again")


async def _restart(process: Process, load: Load, *, crash: bool) -> None:
    status = await trio.to_thread.run_sync(lambda: process.stop(kill=crash))
    if crash:
        await trio.sleep(_REDIS_DOWN_SECONDS)
    elif status:
        load.misses.append(f"A replica exited with status {status}")
    await trio.to_thread.run_sync(process.start)
