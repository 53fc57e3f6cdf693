"""The client of the skills scenarios. It loads a skill, and goes on unless `Client` objects."""

import os
import sys

import trio

from mcpipe import Client


async def main(url):
    async with Client(url, timeout=20) as client:
        [skill] = await client.list_skills()
        if not os.environ["MCP_CONFORMANCE_SCENARIO"].endswith("no-prefetch"):
            await client.read_skill(skill)
            await client.read_skill(skill, "references/FORMS.md")


if __name__ == "__main__":
    trio.run(main, sys.argv[-1])
