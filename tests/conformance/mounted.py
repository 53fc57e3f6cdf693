"""The conformance server, mounted with no prefix in an empty parent."""

from mcpipe import Server
from tests.conformance.server import server as fixture

server = Server("parent", version="1.0.0")
server.mount(fixture)
