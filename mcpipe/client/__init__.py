"""The client: one class for every kind of server, on either era."""
