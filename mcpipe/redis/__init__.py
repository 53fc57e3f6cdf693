"""What replicas share, in Redis: `server.asgi(cluster=Redis(url))`. Needs the `redis` extra."""

from mcpipe.redis.cluster import Redis

__all__ = ["Redis"]
