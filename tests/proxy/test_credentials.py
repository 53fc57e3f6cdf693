"""A caller's token reaches a backend only if a hook sends it."""

import pytest

from mcpipe import Context, Identity, Proxy, Server


@pytest.fixture
async def backend_url(nursery):
    backend = Server("backend")

    @backend.tool
    async def seen(ctx: Context):
        return ctx.http.headers.get("authorization", "nothing")

    return await nursery.start(
        lambda task_status: backend.serve_http(port=0, task_status=task_status)
    )


async def seen_through(proxy, nursery, connect):
    def serve(task_status):
        return proxy.serve_http(port=0, auth=lambda http: Identity("ann"), task_status=task_status)

    async with connect(await nursery.start(serve), headers={"Authorization": "Bearer t"}) as client:
        return (await client.call_tool("seen")).text


async def test_not_by_default(backend_url, nursery, connect):
    assert await seen_through(Proxy(backend_url), nursery, connect) == "nothing"


async def test_by_a_hook(backend_url, nursery, connect):
    def forward(request):
        return {"Authorization": request.http.headers["authorization"]}

    proxy = Proxy(backend_url, headers=forward, per_identity=True)
    assert await seen_through(proxy, nursery, connect) == "Bearer t"


def test_a_hook_cannot_share_one_callers_connection_with_all():
    with pytest.raises(ValueError, match="per_identity"):
        Proxy("http://127.0.0.1:1/mcp", headers=lambda request: {})
