"""Tools that call other tools. Each inner call enters at the outermost server, as a client's does.

A question ends a stateless client's request, and the bulk then runs again from the top. So every
inner call is a `once` step: one that has finished is replayed, and only one that asked runs again.
"""

from collections.abc import Iterable
from typing import Annotated, Any

import attrs

from mcpipe.contrib.bulk import BulkResult, in_order
from mcpipe.pipeline import failures
from mcpipe.pipeline.caller import scope_set
from mcpipe.pipeline.peer import Peer, Relay
from mcpipe.pipeline.request import Request
from mcpipe.protocol import codec
from mcpipe.protocol.content import ToolResult
from mcpipe.protocol.errors import McpError, ToolError
from mcpipe.protocol.jsonrpc import Json
from mcpipe.registry.context import Context
from mcpipe.registry.hints import Field
from mcpipe.routing.methods import TOOLS
from mcpipe.server import Server

# In `_meta`, not `state`, so that it also reaches the bulk tools of a server behind a proxy.
_INSIDE = "mcpipe/bulk"

_Continue = Annotated[bool, Field("If false, calls that have not begun when one fails are skipped")]
_Concurrency = Annotated[int, Field("How many calls may run at once", ge=1)]


@attrs.frozen
class Call:
    tool: str
    arguments: dict[str, Any] = attrs.Factory(dict)


def add_bulk_tools(
    server: Server, *, max_calls: int = 100, max_concurrency: int = 8, scopes: Iterable[str] = ()
) -> None:
    """Add `call_tools_bulk` and `call_tool_bulk`, which call the tools of `server` and its mounts.

    `scopes` are needed for the bulk tools themselves. Each inner call needs its own as well.
    """
    if max_calls < 1 or max_concurrency < 1:
        raise ValueError("max_calls and max_concurrency must be at least 1")

    async def call_tools_bulk(
        ctx: Context,
        calls: list[Call],
        continue_on_error: _Continue = True,
        concurrency: _Concurrency = 1,
    ) -> dict[str, Any]:
        if ctx.meta.get(_INSIDE):
            raise ToolError("A bulk call cannot be made from inside another")
        if len(calls) > max_calls:
            raise ToolError(f"{len(calls)} calls are more than {max_calls} (max_calls)")
        width = min(concurrency, max_concurrency)
        results = await in_order(len(calls), _Bulk(ctx, calls).run, continue_on_error, width)
        return {"results": [result.to_wire() for result in results]}

    async def call_tool_bulk(
        ctx: Context,
        tool: str,
        arguments: list[dict[str, Any]],
        continue_on_error: _Continue = True,
        concurrency: _Concurrency = 1,
    ) -> dict[str, Any]:
        calls = [Call(tool, each) for each in arguments]
        return await call_tools_bulk(ctx, calls, continue_on_error, concurrency)

    needed = scope_set(scopes)
    for function, summary in (
        (call_tools_bulk, "Call several tools"),
        (call_tool_bulk, "Call one tool once for each set of arguments"),
    ):
        description = (
            f"{summary}: up to {max_calls} calls, {max_concurrency} at once. The results are in "
            'the order of the calls, each with the status "ok", "error" or "skipped".'
        )
        server.add_tool(function, description=description, scopes=needed)


class _Bulk:
    def __init__(self, ctx: Context, calls: list[Call]) -> None:
        self._ctx = ctx
        self._calls = calls
        self._meta = {k: v for k, v in ctx.meta.items() if k != "progressToken"} | {_INSIDE: True}
        self._shown = {ctx.request.outward(e.name) for e in ctx.server.catalogue.entries(TOOLS)}

    async def run(self, index: int, stopped: bool) -> BulkResult:
        call, peer, key = self._calls[index], self._ctx.request.peer, f"bulk-{index}"

        async def begin() -> int | None:
            return None if stopped else peer.round

        async def step() -> Json:
            # Remembered, because a call that is waiting for an answer has begun, and must finish.
            began = await peer.once(f"{key}-began", begin)
            return {} if began is None else await self._call(call, _Since(peer.nested(key), began))

        outcome = await peer.once(key, step)
        if "error" in outcome:
            return BulkResult(call.tool, error=McpError(**outcome["error"]))
        return BulkResult(call.tool, ToolResult.from_wire(outcome["result"]) if outcome else None)

    async def _call(self, call: Call, peer: Peer) -> Json:
        outer = self._ctx.request
        try:
            result = await outer.root(self._request(call, peer))
            return {"result": codec.plain(ToolResult.from_wire(result).to_wire())}
        except failures.FAILURES as error:
            if failures.is_interruption(error):
                raise
            public = failures.intended(error) or failures.mask(error, outer.method, expose=False)[0]
        if isinstance(public, ToolError):
            return {"result": public.to_result()}
        return {"error": public.to_wire()}

    def _request(self, call: Call, peer: Peer) -> Request:
        """Under a mount, a tool may be named as the client sees it, or as this server does."""
        outer = self._ctx.request
        name = call.tool if call.tool in self._shown else outer.outward(call.tool)
        if name is None:
            raise TOOLS.unknown(call.tool)
        params = {"name": name, "arguments": codec.plain(call.arguments), "_meta": dict(self._meta)}
        return outer.replace(params=params, peer=peer, state={})


class _Since(Relay):
    """Counts rounds from the one in which a call began, as that is the round it is charged in."""

    round: Any = property(lambda self: self.outer.round - self._began + 1)

    def __init__(self, outer: Peer, began: int) -> None:
        super().__init__(outer)
        self._began = began
