"""What real documents get wrong, or say in an unusual way."""

import json

import pytest

from mcpipe import Client, Server
from mcpipe.openapi import Rule, from_openapi
from mcpipe.protocol.tags import tags_of
from tests.openapi.documents import (
    TEXT,
    UNUSED,
    body,
    call,
    document,
    fields,
    parameter,
    ref,
    sent,
    tools,
)


@pytest.mark.parametrize("place", ["path", "query", "header"])
async def test_a_parameter_that_borrows_a_read_only_schema_is_an_argument(shop, place):
    source = document(
        "/echo/{n}" if place == "path" else "/echo",
        schemas={"Id": {"type": "integer", "readOnly": True}},
        parameters=[parameter("n", place, required=True, schema=ref("Id"))],
    )
    schema = (await tools(source))["op"].input_schema
    assert (schema["properties"], schema["required"]) == ({"n": {"type": "integer"}}, ["n"])
    request = await sent(source, shop, {"n": 7})
    assert "/echo/7" in request["path"] or "7" in (
        request["query"][2:],
        request["headers"].get("n"),
    )


async def test_a_whole_body_that_is_read_only_is_an_argument(shop):
    source = document(requestBody=body({"type": "array", "readOnly": True}))
    assert (await sent(source, shop, {"body": [1]}))["body"] == "[1]"


@pytest.mark.parametrize(
    ("offered", "value", "chosen"),
    [
        (["json-patch", "strategic-merge-patch", "merge-patch"], {"a": 1}, "merge-patch"),
        (["json-patch", "strategic-merge-patch"], {"a": 1}, "strategic-merge-patch"),
        (["merge-patch", "json-patch"], [{"op": "test"}], "json-patch"),
        (["json-patch"], {"a": 1}, "json-patch"),
    ],
)
async def test_a_patch_goes_as_a_type_that_fits_it(shop, offered, value, chosen):
    schema = {"type": "object" if isinstance(value, dict) else "array"}
    content = {f"application/{kind}+json": {"schema": schema} for kind in offered}
    request = await sent(document(requestBody={"content": content}), shop, {"body": value})
    assert request["headers"]["content-type"] == f"application/{chosen}+json"
    assert json.loads(request["body"]) == value


RESERVED = document("/echo/{p}", parameters=[parameter("p", "path", allowReserved=True)])
RESERVED["paths"] |= {"/echo/{p}:wipe": {"post": {}}, "/echo/admin/{x}": {"post": {}}}


@pytest.mark.parametrize(
    ("value", "written"),
    [("projects/p", "projects/p"), ("a%2Fb/c@d", "a%2Fb/c@d"), ("a?b#c %", "a%3Fb%23c%20%25")],
)
async def test_allow_reserved_in_a_path(shop, value, written):
    assert (await sent(RESERVED, shop, {"p": value}))["path"] == f"/echo/{written}"


@pytest.mark.parametrize(
    "value", ["../x", "a/../..", "%2e%2E/x", "a%2F..%2Fb", "a\\..", "/", "admin/x", "a/b/c:wipe"]
)
async def test_allow_reserved_reaches_no_other_path(shop, value):
    assert (await call(RESERVED, shop, {"p": value})).text.startswith("Invalid arguments")


async def test_allow_reserved_in_a_query_keeps_one_value(shop):
    source = document(parameters=[parameter("q", allowReserved=True)])
    assert (await sent(source, shop, {"q": "a/b:c&d=e+#"}))["query"] == "q=a/b:c%26d%3De%2B%23"


@pytest.mark.parametrize(
    ("operation", "warning"),
    [
        ({"requestBody": body(fields(v=ref("Gone")))}, "leads nowhere"),
        ({"requestBody": body({"oneOf": [ref("Gone"), TEXT]})}, "leads nowhere"),
        ({"requestBody": body(fields(v="string"))}, "a schema must be a mapping"),
        ({"requestBody": body({"properties": []})}, "'properties' must be a mapping"),
        ({"parameters": [{"$ref": "#/paths/~1echo/post/parameters/0"}]}, "circle of references"),
        ({"parameters": [parameter("a b", "header")]}, "not a valid header name"),
        ({"parameters": [parameter("a", style="matrix")]}, "cannot have the style"),
        ({"parameters": [parameter("a", explode="yes")]}, "must be true or false"),
        ({"parameters": [parameter("a", schema={"items": fields()})]}, "written as JSON"),
        ({"requestBody": body({"not": TEXT})}, "'not' in a schema is left for the API"),
        ({"requestBody": body(TEXT, "multipart/form-data")}, "a form is no object"),
        ({"requestBody": body(fields(a=TEXT), "application/form-data")}, "taken as a file"),
        ({"parameters": [parameter("Cookie", "header")]}, "never an argument"),
        ({"parameters": [parameter(n, schema=fields(x=TEXT)) for n in "ab"]}, "the names ['x']"),
        ({"parameters": "a"}, "must be a list"),
        ({"description": ["a"]}, "must be text"),
        ({"responses": {"200": ref("Gone")}}, "no output schema"),
    ],
)
async def test_a_small_flaw_costs_a_warning(caplog, operation, warning):
    assert list(await tools(document(**operation), output_schemas=True)) == ["op"]
    [message] = caplog.messages
    assert message.startswith("In 'POST /echo (op)'") and warning in message


@pytest.mark.parametrize(
    ("schema", "value", "warning"),
    [
        ({"type": "integer", "enum": ["1", "2"]}, 1, "read as of type integer"),
        ({"type": "boolean", "enum": ["true"]}, True, "read as of type boolean"),
        ({"type": "object", "required": ["a"], "additionalProperties": False}, {"a": 1}, "forbids"),
        ({"type": "array", "enum": ["a", "b"]}, ["a"], "that of its items"),
        ({"type": "integer", "enum": ["low"]}, 1, "no value of its enum"),
        (TEXT | {"enum": []}, "a", "no value of its enum"),
        (TEXT | {"enum": ["abc"], "maxLength": 2}, "ab", "no value of its enum"),
        (TEXT | {"minLength": 3, "maxLength": 1}, "a", "minLength is above its maxLength"),
        (TEXT | {"pattern": "/^a+$/"}, "aa", "without its slashes"),
        (TEXT | {"pattern": "/^a+$/i"}, "AA", "can have no flags"),
        (TEXT | {"pattern": "^a$:b$"}, "a", "no text matches it"),
        (TEXT | {"pattern": "^[[:alnum:]_]+$"}, "a", "cannot have [:alnum:]"),
        (TEXT | {"pattern": " ^[a-z]+$"}, "a", "no text matches it"),
        (TEXT | {"pattern": r"^[a-z]*$\{2,64\}$"}, "a", "no text matches it"),
        (TEXT | {"pattern": "^arn:(a|b)/^.{1,9}$"}, "a", "no text matches it"),
        (TEXT | {"pattern": "^[a-z]$", "minLength": 3}, "abc", "no match has its minLength"),
        (TEXT | {"pattern": "^((?!--|..)[a-z.-])+$"}, "a.b", "read as two dots"),
        (ref("Chain"), {"next": {}}, "must contain itself without end"),
        (False, 1, "not allowed"),
    ],
)
async def test_a_schema_that_nothing_fits_does_not_block_the_call(
    shop, caplog, schema, value, warning
):
    source = document(
        schemas={"Chain": fields(next=ref("Chain")) | {"required": ["next"]}},
        requestBody=body(fields(v=schema) | {"required": ["v"]}),
    )
    assert json.loads((await sent(source, shop, {"v": value}))["body"]) == {"v": value}
    assert warning in caplog.text


async def test_one_warning_names_every_operation_that_shares_a_flaw(caplog):
    source = document(schemas={"A": {"allOf": [ref("Gone")]}}, requestBody=body(ref("A")))
    source["paths"]["/b"] = {"put": {"requestBody": body(fields(a=ref("A")))}}
    await tools(source)
    [message] = caplog.messages
    assert message.startswith("In 'POST /echo (op)', 'PUT /b': the $ref")


async def test_a_flaw_deep_in_a_shared_schema_names_every_operation(caplog):
    source = document(schemas={"A": fields(a=fields(b=ref("Gone")))}, requestBody=body(ref("A")))
    source["paths"]["/b"] = {"put": {"requestBody": body(ref("A"))}}
    await tools(source)
    assert caplog.messages[0].startswith("In 'POST /echo (op)', 'PUT /b': the $ref")


async def test_an_enum_that_nothing_fits_is_still_shown():
    source = document(parameters=[parameter("n", schema={"type": "integer", "enum": ["0 (Off)"]})])
    listed = (await tools(source))["op"].input_schema["properties"]["n"]
    assert listed == {"type": "integer", "description": "Documented values: 0 (Off)"}


async def test_properties_behind_a_reference():
    source = document(schemas={"A": {"a": TEXT}}, requestBody=body({"properties": ref("A")}))
    assert (await tools(source))["op"].input_schema["properties"] == {"a": TEXT}


async def test_a_body_that_needs_some_field(shop):
    source = document("/echo/{p}", requestBody=body(fields(a=TEXT, b=TEXT) | {"minProperties": 1}))
    assert (await call(source, shop, {"p": "1"})).text.startswith("Invalid arguments")
    assert (await sent(source, shop, {"p": "1", "b": "x"}))["body"] == '{"b":"x"}'


async def test_an_array_with_properties_is_sent_as_an_array(shop):
    source = document(requestBody=body(fields(empty={"type": "boolean"}) | {"type": "array"}))
    assert (await sent(source, shop, {"body": [1]}))["body"] == "[1]"


async def test_a_path_value_with_only_read_only_fields_is_text(shop, caplog):
    version = fields(major={"readOnly": True}) | {"additionalProperties": False}
    source = document("/echo/{v}", parameters=[parameter("v", "path", schema=version)])
    assert (await sent(source, shop, {"v": "1.2"}))["path"] == "/echo/1.2"
    assert "it is taken as text" in caplog.text


async def test_a_path_without_its_first_slash(shop, caplog):
    assert (await sent(document("x"), f"{shop}/echo"))["path"] == "/echo/x"
    assert "as if it began with '/'" in caplog.text


async def test_swagger_parameters_in_an_openapi_3_document(shop):
    given = [parameter("n", type="integer"), parameter("b", "body", schema=fields(a=TEXT))]
    request = await sent(document(parameters=given), shop, {"n": "1", "a": "x"})
    assert (request["query"], request["body"]) == ("n=1", '{"a":"x"}')


@pytest.mark.parametrize(
    ("name", "written"),
    [("a.png", 'filename="a.png"'), ('é"\n', "filename*=UTF-8''%C3%A9%22%0A")],
)
async def test_a_body_that_is_a_file_keeps_its_name(shop, name, written):
    source = document(requestBody=body({}, "image/png"))
    request = await sent(source, shop, {"body": {"text": "x", "filename": name}})
    assert request["headers"]["content-disposition"] == f"attachment; {written}"


async def test_other_multipart_types(shop):
    source = document(requestBody=body(fields(a=TEXT), "multipart/related"))
    request = await sent(source, shop, {"a": "x"})
    assert request["headers"]["content-type"].startswith("multipart/related; boundary=")
    assert 'name="a"\r\n\r\nx\r\n' in request["body"]


async def test_operations_carry_their_tags():
    source = document(tags=["pets", 2, ""])
    source["paths"]["/a"] = {"get": {"tags": "stores"}}
    server = Server("outer")
    api = from_openapi(source, UNUSED, rules=[Rule("resource", method="GET")])
    server.mount(api, tags={"pets", "stores"})
    async with Client(server) as client:
        [tool] = (await client.request("tools/list"))["tools"]
        [resource] = (await client.request("resources/list"))["resources"]
    assert (tags_of(tool), tags_of(resource)) == ({"pets", "2"}, {"stores"})
