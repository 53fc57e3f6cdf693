import pytest

from mcpipe import Client, Context, Server
from mcpipe.contrib import Mixin, prompt, resource, tool


class Counter(Mixin):
    def __init__(self, count=0):
        self.count = count

    @tool
    async def add(self, n: int, ctx: Context) -> int:
        """Count up."""
        self.count += n
        return self.count

    @resource("count://now")
    @tool(name="get", read_only=True)
    def value(self) -> str:
        return str(self.count)

    @resource("count://times/{n}")
    def times(self, n: int) -> str:
        return str(self.count * n)

    @prompt
    @staticmethod
    def explain(topic: str) -> str:
        return f"Explain {topic}"

    @property
    def untouched(self):
        raise AssertionError("Registering reads no property")


async def test_each_instance_registers_under_its_prefix(connect):
    server = Server("test")
    Counter().register(server)
    Counter(10).register(server, prefix="b")
    async with connect(server) as client:
        tools = {each.name: each for each in await client.list_tools()}
        assert list(tools) == ["add", "get", "b_add", "b_get"] and tools["b_get"].read_only
        assert tools["add"].description == "Count up."
        assert list(tools["add"].input_schema["properties"]) == ["n"]
        assert (await client.call_tool("b_add", {"n": 1})).text == "11"
        assert (await client.read_resource("count://now"))[0].text == "0"
        assert (await client.read_resource("count://b/times/2"))[0].text == "22"
        assert (await client.get_prompt("b_explain", {"topic": "x"})).messages[
            0
        ].text == "Explain x"


async def test_a_subclass_overrides_and_removes():
    class Fixed(Counter):
        add = None

        def value(self) -> str:
            return "fixed"

    Fixed().register(server := Server("test"))
    async with Client(server) as client:
        assert [each.name for each in await client.list_tools()] == ["get"]
        assert (await client.call_tool("get")).text == "fixed"


async def test_a_collision_registers_nothing():
    server = Server("test")
    server.add_prompt(lambda: "mine", name="explain")
    with pytest.raises(ValueError, match="already is a prompt"):
        Counter().register(server)
    async with Client(server) as client:
        assert await client.list_tools() == await client.list_resources() == []
        assert (await client.get_prompt("explain")).messages[0].text == "mine"


def test_mistakes_are_refused():
    with pytest.raises(TypeError, match="name="):
        tool("add")
    with pytest.raises(TypeError, match="needs its URI"):
        resource(lambda self: "")
    with pytest.raises(ValueError, match="prefix"):
        Counter().register(Server("test"), prefix="a b")
