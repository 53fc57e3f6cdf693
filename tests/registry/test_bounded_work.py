"""No arguments are expensive. Unbounded work takes minutes here, so the margins are wide."""

import dataclasses
import datetime
import json
import random
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import pydantic
import pytest

from benchmarks import costly, fuzz_cost
from benchmarks.mutations import Fault
from mcpipe import Client, Context, Field, Limits, Proxy, Server, errors
from mcpipe.middleware import Gate, RateLimit, confirm_destructive
from mcpipe.registry.validation import InputSchema
from mcpipe.testing import http_client
from tests.conftest import MODERN
from tests.helpers import refused, serving
from tests.registry.test_tools import receiving
from tests.wire import message

AMPLE_SECONDS = 5


def shaped(name, size):
    return costly.CASES[name][1](random.Random(0), size)


@pytest.mark.parametrize(
    ("name", "size", "expected"),
    [
        ("union_valid", 3000, "taken"),
        ("union_wrong_type", 673, ".left: expected object or string, got boolean"),
        ("union_bad_date", 3000, ".left: Invalid RFC3339"),
        ("twins_valid", 3000, "taken"),
        ("twins_bad_date", 3000, ".left: Invalid RFC3339"),
        ("model_union_valid", 3000, "taken"),
        ("model_union_wrong_type", 673, ".left: expected object or string, got boolean"),
        ("model_union_bad_date", 3000, ".left: Input should be a valid"),
        ("model_twins_valid", 3000, "(max_check_time)"),
        ("given_union", 673, ".left: expected object, got boolean"),
        ("given_fan", 100, "value[0]: expected integer, got string"),
        ("rows_empty", 200_000, "value: the value has more than 10 items"),
        ("rows_empty", 450_000, "(max_argument_values)"),
        ("rows_as_text", 450_000, "(max_argument_values)"),
        ("rows_last_bad", 9000, "value[1000].id: is required"),
        ("models_unchecked", 200_000, "value[0].id: Field required"),
        ("model_unknown_keys", 200_000, "only 2 are known"),
        ("long_key", 200_000, "is not a known name"),
        ("colliding_keys", 275_000, "keys have the same hash"),
        ("colliding_uuids", 275_000, "keys have the same hash"),
        ("model_colliding_keys", 2_000_000, "(max_check_time)"),
        ("close_integers", 275_000, "taken"),
        ("huge_integers", 1_000_000, "(max_argument_values)"),
        ("extreme_floats", 1_000_000, "taken"),
        ("quoted_marks", 4_000_000, "taken"),
        ("nested_arrays", 4_000_000, "(max_message_values)"),
        ("nested_objects", 4_000_000, "(max_message_values)"),
        ("huge_decimal", 1_000_000, "taken"),
        ("nested_quantifier", 1_000_000, "does not match"),
        ("look_ahead", 1_000_000, "(max_check_time)"),
    ],
)
async def test_costly_arguments_get_a_short_answer_soon(name, size, expected):
    text, seconds = await fuzz_cost.send(name, shaped(name, size))
    assert expected in text
    assert len(text) < 8200 and seconds < AMPLE_SECONDS


async def test_a_gate_checks_a_backends_recursive_union():
    gateway = Server("gateway")
    gateway.mount(Proxy(costly.build("union_wrong_type")))
    gateway.use(Gate(confirm_destructive))
    async with Client(gateway) as client:
        value = json.loads(shaped("union_wrong_type", 2000))
        result = await client.call_tool("take", {"value": value})
    assert result.is_error and result.text.endswith("expected object or string, got boolean")


CAPPED = """
import resource, sys
if sys.platform == "linux":
    resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
from benchmarks import costly, fuzz
fuzz.main(["--count=0", f"--costly={len(costly.CASES)}", "--seed=1", "--max-seconds=5"])
"""


@pytest.mark.slow
def test_the_fuzzer_finds_nothing_costly_under_a_memory_cap():
    root = Path(__file__).parents[2]
    output = subprocess.check_output([sys.executable, "-c", CAPPED], cwd=root, text=True)
    assert f"{len(costly.CASES)} costly messages" in output


async def test_the_fuzzer_fails_on_cost():
    with pytest.raises(Fault, match="union_valid of"):
        await fuzz_cost.run(1, seed=0, max_seconds=0)


async def test_the_size_limit_is_a_setting_for_tools_prompts_and_forms():
    async def tool(ctx: Context, items: list[int]):
        return (await ctx.elicit("More?", {"type": "object"})).action if not items else len(items)

    server = serving(tool, limits=Limits(max_argument_values=20))

    @server.prompt
    def prompt(items: list[int]):
        return "text"

    async with Client(server, on_elicit=lambda question: {"a": [0] * 20}) as client:
        assert (await client.call_tool("tool", {"items": [0] * 9})).text == "9"
        for items in ([0] * 10, []):
            assert "max_argument_values" in (await client.call_tool("tool", {"items": items})).text
        with refused(errors.INVALID_PARAMS, "max_argument_values"):
            await client.get_prompt("prompt", {"items": str([0] * 20)})


async def test_a_check_that_is_cut_short_accepts_nothing():
    # Under `not`, a keyword that gives up would otherwise count in the value's favour.
    banned = {"not": {"pattern": "(?=.*x)a"}}
    server = Server("test")
    server.add_tool(
        lambda: "ran", name="tool", input_schema={"type": "object", "properties": {"a": banned}}
    )
    async with Client(server) as client:
        assert "max_check_time" in (await client.call_tool("tool", {"a": "ax" * 10_000})).text


@pytest.mark.parametrize(
    ("schema", "value", "problem"),
    [
        (
            {"uniqueItems": True},
            [{"a": 1, "b": [2]}, {"b": [2.0], "a": 1}],
            "a: the value has non-",
        ),
        ({"uniqueItems": True}, [1, True, "1", 2**64, 2**64 + 1], None),
        ({"multipleOf": 0.1}, 0.3, None),
        ({"multipleOf": 2}, 3, "a: the value is not a multiple of 2"),
        ({"const": "x"}, "y", 'a: "x" was expected'),
        ({"not": {"type": "null"}}, None, "a: does not satisfy the schema's not"),
        ({"oneOf": [{"minimum": 1}, {"minimum": 2}]}, 3, "a: does not satisfy the schema's oneOf"),
        ({"if": {"minimum": 1}, "then": {"maximum": 2}}, 3, "maximum of 2"),
        ({"allOf": [{"required": ["b"]}]}, {}, "a.b: is required"),
        ({"dependentRequired": {"b": ["c"]}}, {"b": 1}, "a.c: is required"),
        ({"propertyNames": {"maxLength": 1}}, {"bc": 1}, "a.bc: is not an allowed name"),
        ({"patternProperties": {"^b": {"type": "null"}}}, {"bc": 1}, "a.bc: expected null"),
        ({"properties": {"b/~%é ": {"type": "null"}}}, {"b/~%é ": 1}, "expected null"),
        ({"prefixItems": [{}], "items": False}, [1, 2], "a[1]: is not allowed"),
        ({"unevaluatedProperties": False}, {"b": 1}, "a.b: is not a known name"),
    ],
    ids=str,
)
@pytest.mark.parametrize("root", [{}, {"$id": "https://example.com/tool"}])
async def test_each_keyword_of_a_given_schema_is_explained(schema, value, problem, root):
    server = Server("test")
    given = {**root, "type": "object", "properties": {"a": schema}}
    server.add_tool(lambda: "ran", name="tool", input_schema=given)
    async with Client(server) as client:
        assert (problem or "ran") in (await client.call_tool("tool", {"a": value})).text


async def test_an_older_draft_is_explained_by_its_own_rules():
    pair = {"items": [{"type": "null"}, {"minimum": 1, "exclusiveMinimum": True}]}
    given = {"$schema": "http://json-schema.org/draft-04/schema#", "type": "object"}
    server = Server("test")
    server.add_tool(lambda: "ran", name="tool", input_schema=given | {"properties": {"a": pair}})
    async with Client(server) as client:
        assert "a[1]: the value is less" in (await client.call_tool("tool", {"a": [None, 1]})).text


async def test_an_old_msgspecs_error_keeps_its_reason(monkeypatch):
    class ValidationError(Exception):  # As in msgspec 0.19, where it is no ValueError.
        pass

    def convert(value, hint):
        raise ValidationError("Invalid RFC3339 encoded date")

    monkeypatch.setattr("msgspec.ValidationError", ValidationError)
    monkeypatch.setattr("msgspec.convert", convert)
    async with Client(receiving(datetime.date)[0]) as client:
        assert "value: Invalid RFC3339" in (await client.call_tool("tool", {"value": "x"})).text


class Place(pydantic.BaseModel):
    shard: Annotated[int, Field(header="Shard")]


async def post(http, arguments, shard):
    headers = {"mcp-protocol-version": MODERN, "mcp-method": "tools/call", "mcp-name": "tool"}
    body = message("tools/call", {"name": "tool", "arguments": arguments}, 1, MODERN)
    headers |= {"accept": "application/json"} | ({"mcp-param-shard": shard} if shard else {})
    return (await http.post("/mcp", json=body, headers=headers)).json()


async def test_a_caller_who_is_rate_limited_costs_no_validation(monkeypatch):
    checks, fit = [], InputSchema.fit
    monkeypatch.setattr(InputSchema, "fit", lambda *given: checks.append(1) or fit(*given))
    server, seen = receiving(Place)
    server.use(RateLimit(0.001, burst=1))
    async with http_client(server.asgi()) as http:
        await post(http, {"value": {"shard": 1}}, "1")
        reply = await post(http, {"value": {"shard": 1}}, "1")
    assert reply["error"]["code"] == errors.RATE_LIMITED
    assert len(checks) == len(seen) == 1


@pytest.mark.parametrize(
    "arguments",
    [{"value": {"shard": "1e2"}}, {"value": '{"shard": 100}'}, '{"value": {"shard": "100.0"}}'],
)
async def test_json_text_hides_nothing_from_the_header_check(arguments):
    server, seen = receiving(Place)
    async with http_client(server.asgi()) as http:
        for shard in (None, "1e2", "7"):
            assert (await post(http, arguments, shard))["error"]["code"] == errors.HEADER_MISMATCH
        await post(http, arguments, "100")
    assert seen == [Place(shard=100)]


@dataclasses.dataclass
class Doubled:
    n: int

    def __init__(self, n):
        self.n = 2 * n


@dataclasses.dataclass(frozen=True)
class Reading:
    day: datetime.date
    count: int
    level: float = 0.5


@pytest.mark.parametrize("count", [3, 3.0])
async def test_the_fast_path_for_dataclasses_changes_no_meaning(count):
    async def tool(doubled: list[Doubled], readings: list[Reading]) -> str:
        return repr([doubled, readings])

    sent = {"doubled": [{"n": 1}], "readings": [{"day": "2024-02-29", "count": count, "level": 1}]}
    async with Client(serving(tool)) as client:
        text = (await client.call_tool("tool", sent)).text
    assert text == repr([[Doubled(1)], [Reading(datetime.date(2024, 2, 29), 3, 1.0)]])
