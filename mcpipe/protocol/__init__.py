"""The protocol as data: JSON-RPC, MCP's types and errors. Nothing here does I/O."""
