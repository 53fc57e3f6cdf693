"""A backend process that can be told to die, and that will not start while a file exists."""

import os
import sys

from mcpipe import Server

version, blocker = sys.argv[1:]
if os.path.exists(blocker):
    sys.exit("password=hunter2: cannot start")

server = Server("flaky", protocol_versions=[version])
server.add_tool(lambda: os.getpid(), name="pid")
server.add_tool(lambda: os._exit(3), name="crash")
server.run()
