"""The sweep of real documents, whose checker must notice a wrong request."""

import json

import pytest
from click.testing import CliRunner

from benchmarks.sweep import checker, documents
from benchmarks.sweep.__main__ import main
from benchmarks.sweep.original import Original
from mcpipe.openapi import styles
from tests.openapi.documents import TEXT, body, document, fields, parameter, ref

NUMBERS = {"type": "array", "items": {"type": "integer"}}
SOURCE = document(
    "/pets/{id}",
    schemas={"Pet": fields(name=TEXT | {"pattern": "^[A-Z]{3}$"}) | {"required": ["name"]}},
    parameters=[
        parameter("id", "path", required=True, schema={"type": "integer"}),
        parameter("ages", required=True, explode=False, schema=NUMBERS),
        parameter("note", schema=TEXT),
        parameter("X-Kind", "header", required=True, schema={"enum": ["cat"]}),
    ],
    requestBody=body(ref("Pet")),
)
HEADERS = {"x-kind": "cat", "content-type": "application/json"}
GOOD = checker.Received("POST", "/pets/1?ages=1,2", HEADERS, b'{"name": "REX"}')


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "api.json").write_text(json.dumps(SOURCE))
    return path


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"method": "PUT"}, "the method"),
        ({"target": "/pets/1/2?ages=1"}, "the path is"),
        ({"target": "/pets/x?ages=1"}, "parameter 'id'"),
        ({"target": "/pets/1"}, "'ages' is missing"),
        ({"target": "/pets/1?ages=1&ages=2"}, "parameter 'ages'"),
        ({"target": "/pets/1?ages=1%7C2"}, "parameter 'ages'"),
        ({"target": "/pets/1?ages=%5B1%5D"}, "parameter 'ages'"),
        ({"headers": HEADERS | {"x-kind": "dog"}}, "parameter 'x-kind'"),
        ({"headers": HEADERS | {"content-type": "text/plain"}}, "the body's type"),
        ({"headers": {"x-kind": "cat"}, "body": b""}, "the body, or its type"),
        ({"body": b"{}"}, "'name' is missing"),
        ({"body": b'{"name": "rex"}'}, "does not match"),
    ],
)
def test_the_checker_refuses_a_wrong_request(path, change, message):
    [operation] = (original := Original(path)).operations()
    assert [each["name"] for each in checker.check(original, operation, GOOD)] == ["note"]
    with pytest.raises(checker.Misfit, match=message):
        checker.check(original, operation, GOOD._replace(**change))


def test_the_checker_refuses_json_in_place_of_a_style(tmp_path):
    given = parameter("at", explode=False, schema=fields(x=TEXT) | {"required": ["x"]})
    (path := tmp_path / "api.json").write_text(json.dumps(document(parameters=[given])))
    [operation] = (original := Original(path)).operations()
    request = checker.Received("POST", "/echo?at=x,a", {}, b"")
    assert checker.check(original, operation, request) == []
    with pytest.raises(checker.Misfit, match="parameter 'at'"):
        checker.check(original, operation, request._replace(target='/echo?at={"x":"a"}'))


async def test_the_sweep_notices_a_fault_in_the_importer(path, monkeypatch):
    assert await documents.sweep(path) == [("POST /pets/{id}", None, None, None, [])]
    monkeypatch.setattr(styles, "escape", lambda text: text.partition("&")[0])
    [verdict] = await documents.sweep(path)
    assert "was not sent" in verdict.with_all and "was not sent" in verdict.with_possible
    assert verdict.with_required is None
    monkeypatch.setattr(styles, "escape", lambda text: "x")
    [verdict] = await documents.sweep(path)
    assert verdict.with_required and verdict.with_possible and verdict.with_all


async def test_the_sweep_gives_only_arguments_that_can_be_used(tmp_path):
    odd = parameter("page", schema=fields(other=TEXT) | TEXT | {"enum": ["1"]})
    given = [odd, parameter("other", required=True)]
    source = document("/a/{id}", parameters=given, requestBody=body(fields(a=TEXT, b=False)))
    source["paths"]["/a/v1"] = {"post": {}}
    (path := tmp_path / "api.json").write_text(json.dumps(source))
    assert [each.with_all for each in await documents.sweep(path)] == [None, None]


NUMBER = {"type": "integer"}
CLOSED = fields(**{"$schema": TEXT}) | {"additionalProperties": False}


@pytest.mark.parametrize(
    ("route", "operation", "good", "bad"),
    [
        (
            "/a?n={size}",
            {"parameters": [parameter("size", "path", required=True, schema=NUMBER)]},
            ("/a?n=1", b""),
            ("/a?m=1", b""),
        ),
        ("/a", {"requestBody": body(CLOSED)}, ("/a", b'{"$schema": "s"}'), ("/a", b'{"b": "s"}')),
        ("/a", {"requestBody": body(ref("N") | TEXT)}, ("/a", b"1"), ("/a", b'"1"')),
    ],
)
def test_the_checker_reads_unusual_documents(tmp_path, route, operation, good, bad):
    source = document(route, schemas={"N": NUMBER}, **operation)
    (path := tmp_path / "api.json").write_text(json.dumps(source))
    [operation] = (original := Original(path)).operations()

    def check(target, data):
        request = checker.Received("POST", target, HEADERS if data else {}, data)
        return checker.check(original, operation, request)

    assert check(*good) == []
    with pytest.raises(checker.Misfit):
        check(*bad)


def test_the_command_names_a_refused_document_and_goes_on(path, tmp_path):
    (other := tmp_path / "other.json").write_text("{}")
    assert CliRunner().invoke(main, ["openapi", str(path)]).exit_code == 0
    result = CliRunner().invoke(main, ["openapi", str(other), str(path)])
    assert result.exit_code == 1 and f"refused: {other}" in result.output
    assert f"{path}: 1 of 1 fit" in result.output
