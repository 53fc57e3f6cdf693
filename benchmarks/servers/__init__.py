"""The same validated `add(a, b)` tool, on each framework at its best."""
