"""Documents that say a thing twice, or say two things that cannot both hold."""

import json

import pytest

from mcpipe import Client
from mcpipe.openapi import Rule, from_openapi
from tests.openapi.documents import TEXT, body, call, document, fields, parameter, ref, sent, tools

CLOSED = {"additionalProperties": False}
A, B = fields(a=TEXT), fields(b=TEXT)
FIND = document("/echo?q={q}&v=1", "get", parameters=[parameter("q", required=True, schema=TEXT)])


async def test_a_query_parameter_that_the_path_shows_is_one_argument(shop):
    assert list((await tools(FIND))["op"].input_schema["properties"]) == ["q"]
    assert (await sent(FIND, shop, {"q": "a&b"}))["query"] == "v=1&q=a%26b"


async def test_a_query_parameter_that_the_path_shows_in_a_template(shop):
    source = document("/echo?q={q}", "get", parameters=[parameter("q", required=True)])
    async with Client(from_openapi(source, shop, rules=[Rule("template")])) as client:
        [template] = await client.list_resource_templates()
    assert template.uri_template == "openapi://echo{?q}"


@pytest.mark.parametrize("arguments", [{}, {"view": "short"}])
async def test_a_pair_in_the_path_is_sent_once(shop, arguments):
    source = document("/echo?view=short", parameters=[parameter("view")])
    assert (await sent(source, shop, arguments))["query"] == "view=short"


@pytest.mark.parametrize(
    "schema",
    [
        {"allOf": [A | CLOSED, B | CLOSED]},
        {"allOf": [A, B]} | CLOSED,
        {"allOf": [A | {"additionalProperties": {"type": "object"}}, B]},
        A | CLOSED | {"oneOf": [ref("B"), fields(c=TEXT)]},
        A | {"oneOf": [B | CLOSED, fields(c=TEXT) | CLOSED]},
        {"allOf": [CLOSED | {"anyOf": [ref("B"), fields(c=TEXT)]}, A]},
    ],
)
async def test_fields_that_are_described_and_forbidden_are_allowed(shop, caplog, schema):
    source = document(schemas={"B": {"allOf": [B]}}, requestBody=body(fields(v=schema)))
    value = {"v": {"a": "1", "b": "2"}}
    assert json.loads((await sent(source, shop, value))["body"]) == value
    assert "both describes and forbids" in caplog.text
    assert (await call(source, shop, {"v": {"a": [], "b": "2"}})).is_error


@pytest.mark.parametrize(
    "schema",
    [{"allOf": [A | CLOSED, A]}, A | CLOSED | {"oneOf": [A, {"required": ["a"]}]}],
)
async def test_a_closed_schema_that_forbids_none_of_its_fields_stays_closed(shop, caplog, schema):
    source = document(requestBody=body(fields(v=schema)))
    assert "is not a known name" in (await call(source, shop, {"v": {"a": "1", "b": "2"}})).text
    assert not caplog.messages


@pytest.mark.parametrize(
    ("schema", "kind", "warning"),
    [
        (ref("A") | TEXT, "object", "beside a $ref"),
        ({"allOf": [ref("A"), TEXT]}, "string", "the last is used"),
        ({"allOf": [{"type": "integer"}, {"type": "number"}]}, "integer", ""),
        ({"allOf": [TEXT, {"type": "null"}]}, ["string", "null"], "either is accepted"),
        ({"allOf": [{"type": "null"}, ref("A")]}, ["object", "null"], "either is accepted"),
    ],
)
async def test_two_types_for_one_value(caplog, schema, kind, warning):
    source = document(schemas={"A": A}, requestBody=body(fields(v=schema)))
    assert (await tools(source))["op"].input_schema["properties"]["v"]["type"] == kind
    assert warning in caplog.text and bool(warning) == bool(caplog.messages)


async def test_a_field_named_like_another_parameter(shop, caplog):
    given = [
        parameter("id", required=True, schema={"type": "integer"}),
        parameter("owner", schema=fields(id=TEXT)),
    ]
    request = await sent(document(parameters=given), shop, {"id": 1, "owner": {"id": "ada"}})
    assert request["query"] == "id=1&owner%5Bid%5D=ada" and "deepObject" in caplog.text


@pytest.mark.parametrize(
    ("pattern", "listed"),
    [
        (r"\Aa+\Z", "^a+$"),
        (r"\Aa\\Z\z", r"^a\\Z$"),
        (r"^a$|b", r"^a$|b"),
        (r"^[$]a\$b", r"^[$]a\$b"),
        (r" ?(a)?^b$ {0,2}\p{L}*\n", r" ?(a)?^b$ {0,2}\p{L}*\n"),
        (r"(?x) ^ [a-z]+ $", r"(?x) ^ [a-z]+ $"),
        (r"\x20*\u0041?^a", r"\x20*\u0041?^a"),
        (r"^[a[b]_^-]+$", r"^[a[b]_^-]+$"),
        (r"(?m)a$\s+^b", r"(?m)a$\s+^b"),
        (r"^a{,2}[{,2}]\{,2\}$", r"^a{0,2}[{,2}]\{,2\}$"),
    ],
)
async def test_patterns_of_other_dialects(caplog, pattern, listed):
    source = document(parameters=[parameter("p", schema={"pattern": pattern})])
    assert (await tools(source))["op"].input_schema["properties"]["p"] == {"pattern": listed}
    assert not caplog.messages


@pytest.mark.parametrize("value", ["a=b c&d=%26", {"a": "b c", "d": "&"}])
async def test_a_form_that_is_described_as_text(shop, value):
    source = document(requestBody=body(TEXT, "application/x-www-form-urlencoded"))
    assert (await sent(source, shop, {"body": value}))["body"] == "a=b%20c&d=%26"


async def test_a_form_without_named_fields_takes_a_file(shop):
    source = document(requestBody=body(TEXT | {"format": "binary"}, "multipart/form-data"))
    value = {"file": {"base64": "aGk=", "filename": "a.txt"}, "note": {"text": "x"}}
    data = (await sent(source, shop, {"body": value}))["body"]
    assert 'name="file"; filename="a.txt"' in data and "\r\n\r\nhi\r\n" in data
    assert '{"text":"x"}' in data


async def test_an_array_is_not_sent_as_a_form_if_any_type_is_allowed(shop):
    described = {"schema": {"type": "array", "items": TEXT}}
    source = document(requestBody={"content": {"multipart/form-data": described, "*/*": described}})
    request = await sent(source, shop, {"body": ["a"]})
    assert (request["headers"]["content-type"], request["body"]) == ("application/json", '["a"]')


async def test_but_an_array_of_files_is(shop):
    described = {"schema": {"type": "array", "items": TEXT | {"format": "binary"}}}
    source = document(requestBody={"content": {"multipart/form-data": described, "*/*": described}})
    request = await sent(source, shop, {"body": {"file": {"text": "hi", "filename": "a.txt"}}})
    assert 'filename="a.txt"' in request["body"]


@pytest.mark.parametrize(
    ("kind", "schema", "arguments"),
    [
        ("application/json-patch+json", {}, {"body": [{"op": "remove", "path": "/a"}]}),
        ("application/pdf", {}, {"body": "a"}),
        ("application/merge-patch+json", {"type": "array"}, {"body": ["a"]}),
        ("application/x-www-form-urlencoded", A | {"type": ["object", "array"]}, {"a": "1"}),
    ],
)
async def test_otherwise_a_named_type_is_preferred_to_any_type(shop, kind, schema, arguments):
    source = document(requestBody={"content": {"": {}, kind: {"schema": schema}, "*/*": {}}})
    assert (await sent(source, shop, arguments))["headers"]["content-type"] == kind


@pytest.mark.parametrize(
    ("schema", "arguments", "kind", "data"),
    [
        (A, {"a": "1"}, "application/json", '{"a":"1"}'),
        (TEXT, {"body": "1"}, "application/octet-stream", "1"),
    ],
)
async def test_a_body_whose_media_type_is_blank(shop, caplog, schema, arguments, kind, data):
    request = await sent(document(requestBody=body(schema, "")), shop, arguments)
    assert (request["headers"]["content-type"], request["body"]) == (kind, data)
    assert "is blank" in caplog.text


async def test_variables_that_follow_a_hash_in_a_path_are_warned_of(shop, caplog):
    await tools(document("/echo/{id}#{id}"))
    assert not caplog.messages
    source = document("/echo#env/{id}", parameters=[parameter("id", "path", required=True)])
    assert (await sent(source, shop, {"id": "7"}))["query"] == ""
    assert "is not sent, not even ['id']" in caplog.text


async def test_a_warning_names_an_operation_with_a_long_path_in_full(caplog):
    path = "/group" * 50 + "/keys"
    await tools(document(path, parameters=[parameter("p", schema=TEXT | {"enum": []})]))
    assert f"'POST {path} (op)'" in caplog.text
