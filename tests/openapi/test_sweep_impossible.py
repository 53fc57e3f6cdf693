"""The sweep leaves a value out only where no client could send it in a request that fits."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.sweep import documents
from benchmarks.sweep.impossible import Impossible
from benchmarks.sweep.original import Original
from mcpipe.openapi import keywords
from tests.openapi.documents import TEXT, body, document, fields, parameter

IN_SLASHES = TEXT | {"pattern": "/^a+$/"}
CLOSED = {"additionalProperties": False}
CONTRADICTIONS = [
    IN_SLASHES,
    TEXT | {"pattern": "^(a|bc)$:d$"},
    {"type": "array", "items": TEXT, "enum": ["a", "b"]},
    {"type": "integer", "enum": ["0 (User)"]},
    {"allOf": [{"type": "integer"}, TEXT]},
    {"allOf": [fields(a=TEXT) | CLOSED, fields(b=TEXT)]},
    fields(a=IN_SLASHES) | {"required": ["a"]},
    {"type": "array", "items": IN_SLASHES},
]


async def verdict(folder, **operation):
    (path := folder / "api.json").write_text(json.dumps(document(**operation)))
    [only] = await documents.sweep(path)
    return only


@pytest.mark.parametrize("schema", CONTRADICTIONS)
async def test_an_optional_field_that_nothing_fits_is_left_out(tmp_path, schema):
    found = await verdict(tmp_path, requestBody=body(fields(good=TEXT, **{"bad[]": schema})))
    assert found.with_all and found.warnings and not found.with_possible


@pytest.mark.parametrize(
    "parameters",
    [
        [parameter("X-Since", "header", schema=IN_SLASHES)],
        [parameter("", schema=TEXT)],
    ],
)
async def test_so_is_an_optional_parameter(tmp_path, parameters):
    found = await verdict(tmp_path, parameters=parameters)
    assert found.with_all and found.warnings and not found.with_possible


async def test_a_required_value_that_nothing_fits_is_a_misfit(tmp_path):
    found = await verdict(tmp_path, parameters=[parameter("p", required=True, schema=IN_SLASHES)])
    assert found.with_required and found.with_possible


@pytest.mark.parametrize(
    "described",
    [
        body(fields(a=IN_SLASHES), required=False),
        body(fields(a=IN_SLASHES, b=TEXT) | {"required": ["a"]}, required=False),
        body(TEXT | {"format": "binary"}, "multipart/form-data", required=False),
    ],
)
async def test_so_is_an_optional_body_of_which_nothing_can_be_sent(tmp_path, described):
    found = await verdict(tmp_path, requestBody=described)
    assert found.with_possible and not found.with_required


@pytest.mark.parametrize("schema", [TEXT | {"pattern": "^a$|/^b"}, TEXT | {"enum": ["a"]}])
async def test_an_impossible_value_hides_no_fault_beside_it(tmp_path, monkeypatch, schema):
    monkeypatch.setattr(keywords, "_KEPT", {"type"})  # The importer now forgets every other rule.
    found = await verdict(tmp_path, requestBody=body(fields(bad=IN_SLASHES, good=schema)))
    assert "$.good" in found.with_possible


NAMES = st.sampled_from("ab")
VALUES = st.recursive(
    st.sampled_from([None, True, 1, 1.5, "a", "/a", "1"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner),
    max_leaves=3,
)
RULES = st.sampled_from(
    [{"type": kind} for kind in ("string", "integer", "number", "array", "object", "null")]
    + [{"pattern": each} for each in ("/^a", "^/a$", "a$/|1", "/?^a", "a$/?")]
    + [{"enum": each} for each in (["a", 1], ["1"], [["a"]])]
    + [{}, CLOSED, {"required": ["a"]}, {"minItems": 1}, {"nullable": True}]
)
SCHEMAS = st.recursive(
    st.builds(dict.__or__, RULES, RULES),
    lambda inner: st.builds(
        dict.__or__,
        RULES,
        st.dictionaries(st.sampled_from(["allOf", "anyOf"]), st.lists(inner, min_size=1))
        | st.fixed_dictionaries({"items": inner})
        | st.fixed_dictionaries({"properties": st.dictionaries(NAMES, inner)}),
    ),
    max_leaves=5,
)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    (path := tmp_path_factory.mktemp("sweep") / "api.json").write_text(json.dumps(document()))
    return Original(path)


@settings(max_examples=100)
@given(schema=SCHEMAS, values=st.lists(VALUES, min_size=8, max_size=8))
def test_nothing_is_taken_from_a_value_that_fits(original, schema, values):
    impossible = Impossible(original)
    for value in (each for each in values if not original.misfit(each, schema)):
        assert not impossible.is_impossible(value, schema)
        assert impossible.removed_from(value, schema) == value
