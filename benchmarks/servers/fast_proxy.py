"""FastMCP's proxy over one stdio backend, with one session that every call reuses."""

import sys

import uvloop
from fastmcp import Client
from fastmcp.client.transports import StdioTransport
from fastmcp.server import create_proxy


async def main() -> None:
    async with Client(StdioTransport(sys.argv[1], sys.argv[2:])) as backend:
        await create_proxy(backend).run_async(show_banner=False, log_level="WARNING")


uvloop.run(main())
