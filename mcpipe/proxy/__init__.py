"""Another MCP server, behind a handler of ours."""
