"""The server behind the transport tests. Its tools report on each other, so it can be a process."""

import collections
import subprocess
import sys

import trio

from mcpipe import Context, Server, ToolError


def build(**options):
    child = Server("kit")
    events = collections.defaultdict(trio.Event)
    seen = []

    @child.tool
    async def add(a: int, b: int) -> int:
        """Add two integers."""
        return a + b

    @child.tool
    async def echo(text: str) -> str:
        return text

    @child.tool
    async def fail(how: str):
        if how == "nan":
            return float("nan")
        raise ToolError("On purpose") if how == "politely" else RuntimeError("password=hunter2")

    @child.tool
    async def wait(event: str) -> str:
        events[f"{event} awaited"].set()
        try:
            await events[event].wait()
        except trio.Cancelled:
            events[f"{event} abandoned"].set()
            raise
        return event

    @child.tool
    async def fire(event: str) -> None:
        events[event].set()

    @child.tool
    async def nap() -> str:
        await trio.sleep(0.2)
        return "rested"

    @child.tool
    async def count(ctx: Context, to: int) -> str:
        for step in range(1, to + 1):
            await ctx.progress(step, total=to)
        return "counted"

    @child.tool
    async def ask(ctx: Context) -> str:
        return f"Hello, {(await ctx.elicit('Who?', str)).value}"

    @child.tool
    async def grow() -> None:
        child.add_tool(echo, name="grown", replace=True)

    @child.tool
    def litter() -> str:
        print("stray output", flush=True)
        script = "import sys; print('child output'); sys.exit(len(sys.stdin.read()))"
        return f"child read {subprocess.run([sys.executable, '-c', script]).returncode}"

    @child.tool
    async def methods() -> list[str]:
        return seen

    async def record(request, call_next):
        seen.append(request.method)
        if request.is_notification:
            events[request.method].set()
        return await call_next(request)

    parent = Server("served", version="1.2.3", middleware=[record], **options)
    parent.mount(child, prefix="kit")
    return parent


server = build()
app = server.asgi()

if __name__ == "__main__":
    (build(protocol_versions=sys.argv[1:]) if sys.argv[1:] else server).run()
