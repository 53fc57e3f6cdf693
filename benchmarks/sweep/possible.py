"""Takes out of a call's arguments the values that no client could send in a request that fits."""

from collections import Counter

from benchmarks.sweep import checker
from benchmarks.sweep.impossible import Impossible
from mcpipe.openapi import naming


def arguments(document, operation, request, given):
    """Return the remaining arguments, and the parameters that their request must still carry.

    `request` is what the `given` arguments led to. It shows which media type the tool has chosen.
    """
    impossible, rest, kept, expected = Impossible(document), dict(given), {}, []
    shared = _shared_names(document, operation)
    for parameter in operation.parameters:
        if parameter["in"] in ("body", "formData") or not parameter["name"]:
            continue  # A parameter without a name cannot be written.
        name, schema = naming.safe(parameter["name"]), checker.schema_of(document, parameter)
        name = apart if (apart := f"{name}__{parameter['in']}") in rest else name
        if name in rest:
            if impossible.is_impossible(value := rest.pop(name), schema):
                continue
            kept[name] = impossible.removed_from(value, schema)
            if value and not kept[name]:
                continue
        expected.append(parameter)
        if isinstance(kept.get(name), dict) and _is_exploded(parameter):
            kept[name] = {key: each for key, each in kept[name].items() if key not in shared}
    if kind := request.headers.get("content-type"):
        rest = _body(document, operation, kind, rest)
    return kept | rest, expected


def _shared_names(document, operation):
    """Return the names in the query that a server cannot assign to one parameter."""
    uses = Counter()
    for each in (each for each in operation.parameters if each["in"] == "query"):
        fields = document.properties(checker.schema_of(document, each))
        uses.update({each["name"], *(fields if _is_exploded(each) else ())})
    return {name for name, count in uses.items() if count > 1}


def _is_exploded(parameter):
    """Return whether an object's fields are written as if each were a query parameter."""
    is_form = parameter["in"] == "query" and parameter.get("style", "form") == "form"
    return is_form and "content" not in parameter and parameter.get("explode", True)


def _body(document, operation, kind, given):
    _, content = checker.documented_body(document, operation)
    if all(_is_form_without_fields(document, *each) for each in content.items()):
        return {}
    impossible = Impossible(document)
    schema = checker.described_as(content, kind).get("schema", {})
    fields = {naming.safe(name): name for name in document.properties(schema)}
    is_whole = "body" in given and "body" not in fields
    value = given["body"] if is_whole else {fields.get(k, k): v for k, v in given.items()}
    if impossible.is_impossible(value, schema):
        return {}
    value = impossible.removed_from(value, schema)
    arguments = {name: argument for argument, name in fields.items()}
    return {"body": value} if is_whole else {arguments.get(k, k): v for k, v in value.items()}


def _is_form_without_fields(document, kind, described):
    """A multipart form is a set of named parts, so only a schema of an object can describe it."""
    types = document.types(document.follow(described.get("schema", {})))
    return kind == "multipart/form-data" and bool(types) and "object" not in types
