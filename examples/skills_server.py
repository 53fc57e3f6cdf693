"""A folder of skills, mounted in a server and read by a client that verifies them.

To serve the folder alone: `mcpipe skills examples/skills`.
"""

from pathlib import Path

import trio

from mcpipe import Client, Server
from mcpipe.skills import from_skills

server = Server("handbook")
server.mount(from_skills(Path(__file__).parent / "skills"))


async def main() -> None:
    async with Client(server) as client:
        for skill in await client.list_skills():
            print(f"{skill.uri}: {skill.description}")
        notes = await client.get_skill("skill://release-notes/SKILL.md")
        print((await client.read_skill(notes, "references/template.md")).text)


if __name__ == "__main__":
    trio.run(main)
