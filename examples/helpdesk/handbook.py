"""Stands for a server that someone else wrote. The helpdesk runs it as a child process."""

from mcpipe import Server, ToolError

PAGES = {"vpn": "Install the client, then sign in.", "printer": "Turn it off and on again."}

server = Server("handbook")


@server.tool(read_only=True)
async def look_up(topic: str) -> str:
    """Read the handbook's page on a topic."""
    if topic not in PAGES:
        raise ToolError(f"The topics are: {', '.join(PAGES)}")
    return PAGES[topic]


if __name__ == "__main__":
    server.run()
