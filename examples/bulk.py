"""A class whose methods are tools, called in bulk from the client and on the server."""

import trio

from mcpipe import Client, Server, ToolError
from mcpipe.contrib import Mixin, add_bulk_tools, call_tool_bulk, tool


class Stock(Mixin):
    def __init__(self, **counts: int) -> None:
        self.counts = counts

    @tool
    async def take(self, item: str) -> int:
        """Take one, and say how many are left."""
        if not self.counts.get(item):
            raise ToolError(f"No {item} left")
        self.counts[item] -= 1
        return self.counts[item]


server = Server("warehouse")
Stock(bolt=5, nut=1).register(server, prefix="stock")
add_bulk_tools(server)


async def main() -> None:
    order = [{"item": item} for item in ("nut", "nut", "bolt")]
    async with Client(server) as client:
        results = await call_tool_bulk(client, "stock_take", order, continue_on_error=False)
        print("Three requests:", [each.status for each in results])
        result = await client.call_tool(
            "call_tool_bulk", {"tool": "stock_take", "arguments": order}
        )
        print("One request:", [each["status"] for each in result.structured_content["results"]])


if __name__ == "__main__":
    trio.run(main)
