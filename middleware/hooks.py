"""Middleware as a class, with a method for each operation."""

from mcpipe.pipeline.request import Handler, Request, Result

_HOOKS = {
    "tools/call": "on_call_tool",
    "tools/list": "on_list_tools",
    "resources/read": "on_read_resource",
    "resources/list": "on_list_resources",
    "resources/templates/list": "on_list_resource_templates",
    "prompts/get": "on_get_prompt",
    "prompts/list": "on_list_prompts",
}


class Hooks:
    """Override any of the methods. `on_request` sees every message, and wraps the others."""

    async def __call__(self, request: Request, call_next: Handler) -> Result:
        async def operation(request: Request) -> Result:
            name = "on_notification" if request.id is None else _HOOKS.get(request.method)
            result: Result = await (
                getattr(self, name)(request, call_next) if name else call_next(request)
            )
            return result

        return await self.on_request(request, operation)

    async def on_request(self, request: Request, call_next: Handler) -> Result:
        """Every request and notification."""
        return await call_next(request)

    async def on_notification(self, request: Request, call_next: Handler) -> Result:
        """Every notification."""
        return await call_next(request)

    async def on_call_tool(self, request: Request, call_next: Handler) -> Result:
        """`tools/call`."""
        return await call_next(request)

    async def on_list_tools(self, request: Request, call_next: Handler) -> Result:
        """`tools/list`, whole: pages are cut afterwards."""
        return await call_next(request)

    async def on_read_resource(self, request: Request, call_next: Handler) -> Result:
        """`resources/read`."""
        return await call_next(request)

    async def on_list_resources(self, request: Request, call_next: Handler) -> Result:
        """`resources/list`."""
        return await call_next(request)

    async def on_list_resource_templates(self, request: Request, call_next: Handler) -> Result:
        """`resources/templates/list`."""
        return await call_next(request)

    async def on_get_prompt(self, request: Request, call_next: Handler) -> Result:
        """`prompts/get`."""
        return await call_next(request)

    async def on_list_prompts(self, request: Request, call_next: Handler) -> Result:
        """`prompts/list`."""
        return await call_next(request)
