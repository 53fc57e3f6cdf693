"""From a request to what serves it: the method table, the catalogue, mounts."""
