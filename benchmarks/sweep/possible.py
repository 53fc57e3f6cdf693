"""Takes out of a call's arguments the values that no client could send in a request that fits."""

from benchmarks.sweep import checker
from benchmarks.sweep.impossible import Impossible
from mcpipe.openapi import naming


def arguments(document, operation, request, given):
    """Return the remaining arguments, and the parameters that their request must still carry.

    `request` is what the `given` arguments led to. It shows which media type the tool has chosen.
    """
    impossible, rest, kept, expected = Impossible(document), dict(given), {}, []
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
    if kind := request.headers.get("content-type"):
        rest = _body(document, operation, kind, rest)
    return kept | rest, expected


def _body(document, operation, kind, given):
    """A body of which nothing would remain stays whole: a call without it would prove nothing."""
    _, content = checker.documented_body(document, operation)
    schema = checker.described_as(content, kind).get("schema", {})
    fields = {naming.safe(name): name for name in document.properties(schema)}
    is_whole = "body" in given and "body" not in fields
    value = given["body"] if is_whole else {fields.get(k, k): v for k, v in given.items()}
    if not (value := Impossible(document).removed_from(value, schema)):
        return given
    arguments = {name: argument for argument, name in fields.items()}
    return {"body": value} if is_whole else {arguments.get(k, k): v for k, v in value.items()}
