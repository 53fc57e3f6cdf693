"""The one idea: everything that answers a request is a handler, and middleware wraps handlers."""
