"""Where a URL leads, and by which proxy."""

import urllib.request

import httpx2

from mcpipe.pipeline.network import is_loopback


def web_url(text: str) -> httpx2.URL | None:
    """Return `text` as an absolute HTTP URL, if it is one."""
    try:
        url = httpx2.URL(text)
    except (httpx2.InvalidURL, UnicodeError):
        return None
    usable = url.scheme in ("http", "https") and url.host and 0 < (url.port or 80) < 2**16
    return url if usable else None


def origin(url: httpx2.URL) -> str:
    return f"{url.scheme}://{url.netloc.decode()}"


def proxy_for(url: httpx2.URL) -> str | None:
    """The proxy that the environment names. Loopback never goes through one."""
    if is_loopback(url.host) or urllib.request.proxy_bypass(url.netloc.decode()):
        return None
    proxy = urllib.request.getproxies().get(url.scheme)
    return proxy if proxy is None or "://" in proxy else f"http://{proxy}"
