"""What a tool advertises and accepts."""

import itertools
import json

import pytest

from benchmarks.openapi_import import dense_document
from tests.openapi.documents import TEXT, body, call, document, fields, parameter, ref, sent, tools

SCHEMAS = {
    "Base": fields(id={"type": "integer", "readOnly": True}, name=TEXT)
    | {"required": ["id", "name"]},
    "Node": fields(next=ref("Node"), n={"type": "integer"}),
    "Pet": {"oneOf": [ref("Cat"), ref("Dog")]},
    "Cat": {"allOf": [ref("Pet"), fields(lives={"type": "integer"}) | {"required": ["lives"]}]},
    "Dog": {"allOf": [ref("Pet"), fields(bark=TEXT) | {"required": ["bark"]}]},
    "Loop": ref("Loop"),
}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (TEXT | {"nullable": True}, None, 1),
        (TEXT | {"nullable": True, "enum": ["a"]}, None, "b"),
        ({"allOf": [ref("Base")], "nullable": True}, None, {}),
        ({"oneOf": [TEXT, {"type": "integer"}], "nullable": True}, None, []),
        ({"type": "number", "minimum": 0, "exclusiveMinimum": True}, 1, 0),
        ({"type": "number", "minimum": 0, "exclusiveMinimum": False}, 0, -1),
        ({"type": "number", "maximum": float("inf"), "required": True}, 1, "x"),
        (TEXT | {"pattern": "(", "maxLength": 1}, "a", "ab"),
        (TEXT | {"enum": [1, 2]}, "1", "3"),
        (ref("Base"), {"name": "no id"}, {"id": 1}),
        (ref("Node"), {"next": {"next": {"n": 1}}}, {"next": {"next": {"next": {"n": "x"}}}}),
        (ref("Pet"), {"lives": 9, "bark": "both"}, {"lives": "x"}),
        ({"anyOf": [ref("Loop"), TEXT], "type": "integer"}, 1, "x"),
        ({"type": "array", "prefixItems": [TEXT], "items": False}, ["a"], ["a", "b"]),
    ],
)
async def test_what_a_schema_accepts(shop, schema, good, bad):
    source = document(schemas=SCHEMAS, requestBody=body(fields(v=schema)))
    assert json.loads((await sent(source, shop, {"v": good}))["body"]) == {"v": good}
    assert (await call(source, shop, {"v": bad})).text.startswith("Invalid arguments")


async def test_all_of_is_flat_and_path_parameters_are_inherited():
    merged = {"allOf": [ref("Base"), fields(name={"maxLength": 3}, description=TEXT)]}
    source = document(
        schemas=SCHEMAS, requestBody=body(merged), parameters=[parameter("b", schema=TEXT)]
    )
    source["paths"]["/echo"]["parameters"] = [
        parameter("a", description="Shared", schema={"type": "array"}),
        parameter("b", required=True),
    ]
    assert (await tools(source))["op"].input_schema == {
        "type": "object",
        "properties": {
            "a": {"type": "array", "items": {}, "description": "Shared"},
            "b": TEXT,
            "name": TEXT | {"maxLength": 3},
            "description": TEXT,
        },
        "required": ["name"],
        "additionalProperties": False,
    }


async def test_a_null_where_the_api_promised_text_is_passed_on(shop):
    promise = {"200": body(fields(a=TEXT))}
    source = document(
        "/reply", "get", responses=promise, parameters=[*map(parameter, ("type", "hex"))]
    )
    arguments = {"type": "application/json", "hex": b'{"a":null}'.hex()}
    assert await sent(source, shop, arguments) == {"a": None}
    assert "output schema" in (await call(source, shop, arguments, output_schemas=True)).text


async def test_dense_sharing_does_not_make_the_listing_explode():
    listed = await tools(dense_document(1000))
    sizes = [len(json.dumps(tool.input_schema, separators=(",", ":"))) for tool in listed.values()]
    assert len(listed) == 1000 and sum(sizes) < 5 * 2**20


async def test_past_the_budget_only_the_type_is_checked(shop):
    levels = {f"L{n}": fields(a=ref(f"L{n + 1}"), b=ref(f"L{n + 1}")) for n in range(60)}
    source = document(schemas=levels | {"L60": TEXT}, requestBody=body(ref("L0")))
    schema = (await tools(source, max_schema_bytes=1000))["op"].input_schema
    assert len(json.dumps(schema)) < 2000
    deep = {"a": "unchecked"}
    for _ in range(10):
        deep = {"a": deep}
    assert json.loads((await sent(source, shop, deep, max_schema_bytes=1000))["body"]) == deep
    assert (await call(source, shop, {"a": {"b": 1}}, max_schema_bytes=1000)).is_error


@pytest.mark.parametrize("budget", range(200, 1400, 150))
async def test_a_cut_schema_lists_a_field_with_all_that_it_needs_or_not_at_all(budget):
    cat = fields(kind={"const": "cat"}, size={"enum": ["S", "L"]}, name=TEXT)
    cat |= {"required": ["size"], "additionalProperties": False}
    home = fields(**{f"room{n}": {"type": "array", "items": cat} for n in range(9)})
    source = document(requestBody=body(fields(home=home)))
    listed = (await tools(source, max_schema_bytes=budget))["op"].input_schema["properties"]["home"]
    assert len(listed.get("properties", ())) < 9
    for room in listed.get("properties", {}).values():
        whole = room["items"] == cat
        short = {"properties": {k: cat["properties"][k] for k in ("kind", "size")}}
        assert whole or room["items"] == cat | short | {"additionalProperties": True}
    assert budget < 500 or "room0" in listed["properties"]


async def test_a_field_that_is_not_listed_is_still_sent(shop):
    wide = fields(**{f"f{n}": TEXT for n in range(50)}) | {"additionalProperties": False}
    source, value = document(requestBody=body(fields(a=wide))), {"a": {"f0": "x", "f49": "y"}}
    listed = (await tools(source, max_schema_bytes=300))["op"].input_schema["properties"]["a"]
    assert "f0" in listed["properties"] and "f49" not in listed["properties"]
    assert json.loads((await sent(source, shop, value, max_schema_bytes=300))["body"]) == value


async def test_a_long_list_of_arguments_leaves_a_quarter_of_the_budget_for_their_rules():
    state = TEXT | {"enum": ["open", "shut"]}
    schemas = {f"p{n}": TEXT for n in range(50)} | {f"state{n}": state for n in range(50)}
    source = document(parameters=[parameter(k, schema=v) for k, v in schemas.items()])
    listed = (await tools(source, max_schema_bytes=1000))["op"].input_schema["properties"]
    assert listed.keys() == schemas.keys() and listed["state0"] == state
    assert len(json.dumps(listed)) - len(json.dumps(dict.fromkeys(listed, TEXT))) < 300


async def test_descriptions_give_way_to_fields(caplog):
    wordy = fields(**{f"f{n}": fields(x=TEXT) | {"description": "word " * 100} for n in range(5)})
    source = document(requestBody=body(fields(a=wordy | {"description": "Top"})))
    top = (await tools(source, max_schema_bytes=1200))["op"].input_schema["properties"]["a"]
    assert top["description"] == "Top" and not caplog.messages
    assert all(each["properties"] == {"x": TEXT} for each in top["properties"].values())
    assert sum("description" in each for each in top["properties"].values()) == 1


async def test_a_large_schema_gets_what_small_ones_leave(caplog):
    large = fields(a=fields(**{f"f{n}": {"enum": [n]} for n in range(400)}))
    source = document(requestBody=body(large))
    source["paths"] |= {f"/p{n}": {"get": {}} for n in range(300)}
    listed = (await tools(source))["op"].input_schema["properties"]["a"]
    assert listed == large["properties"]["a"] and not caplog.messages
    await tools(source, max_schema_bytes=1000)
    assert caplog.messages[0].endswith("(--max-schema-bytes): op")


async def test_an_invalid_keyword_is_left_out_with_a_warning(caplog):
    source = document(parameters=[parameter("n", schema={"type": "integer", "maximum": "seven"})])
    assert (await tools(source))["op"].input_schema["properties"] == {"n": {"type": "integer"}}
    assert '{"maximum":"seven"}' in caplog.text


@pytest.mark.parametrize("subtypes", [["Cat", "Dog"], ["Cat"]])
@pytest.mark.parametrize("order", [*itertools.permutations(["Pet", "Cat", "Dog"])], ids="-".join)
async def test_a_subtype_has_its_parents_fields_in_any_order(order, subtypes):
    parent = fields(name=TEXT) | {"oneOf": [*map(ref, subtypes)]}
    source = document(schemas=SCHEMAS | {"Pet": parent})
    source["paths"] = {f"/{name}": {"post": {"requestBody": body(ref(name))}} for name in order}
    listed = {name: tool.input_schema["properties"] for name, tool in (await tools(source)).items()}
    assert list(listed["post_Cat"]) == ["name", "lives"]
    assert ("Dog" not in subtypes) or list(listed["post_Dog"]) == ["name", "bark"]
    for alternative in listed["post_Pet"]["body"]["anyOf"]:
        assert alternative["properties"]["name"] == TEXT


async def test_a_long_chain_of_alternatives_does_not_cost_the_operation():
    chain = {f"S{n}": {"oneOf": [TEXT, ref(f"S{n + 1}")]} for n in range(40)}
    source = document(schemas=chain | {"S40": TEXT}, requestBody=body(ref("S0")))
    assert list(await tools(source)) == ["op"]


async def test_null_for_an_optional_argument_is_left_out(shop):
    given = body(fields(a=TEXT, b=TEXT | {"nullable": True}))
    source = document(parameters=[parameter("q", schema=TEXT)], requestBody=given)
    request = await sent(source, shop, {"q": None, "a": None, "b": None})
    assert (request["query"], request["body"]) == ("", '{"b":null}')


async def test_unknown_arguments_are_ignored_if_the_server_says_so(shop):
    source = document(requestBody=body(fields(a=TEXT)))
    request = await sent(source, shop, {"a": "1", "z": 1}, ignore_unknown_arguments=True)
    assert request["body"] == '{"a":"1"}'
