"""Says whether a request fits an operation, by reading it as the API's server would.

It shares no code with the importer. It takes `oneOf` as `anyOf`, ignores `format`, and checks only
the media type of a body that is neither JSON nor a form.
"""

import contextlib
import email.policy
import json
import re
from fnmatch import fnmatch
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote

_FORM = "application/x-www-form-urlencoded"
#: OpenAPI says to ignore the first three as parameters. HTTP itself sets the others.
_NOT_PARAMETERS = {"accept", "content-type", "authorization", "content-length", "host"}
_NOT_PARAMETERS |= {"accept-encoding", "connection", "transfer-encoding"}
_SEPARATORS = {"spaceDelimited": " ", "pipeDelimited": "|", "ssv": " ", "tsv": "\t", "pipes": "|"}


class Received(NamedTuple):
    method: str
    target: str
    headers: dict
    body: bytes


class Misfit(Exception):
    """The request is not one that the document describes."""


def check(document, operation, request):
    """Raise Misfit unless the request fits. Return the parameters that it did not carry."""
    if request.method != operation.method:
        raise Misfit(f"the method is {request.method}")
    path, _, query = request.target.partition("?")
    pairs = {
        "path": _path_values(document, operation, path) + _query_values(operation, query),
        "query": parse_qsl(query, keep_blank_values=True),
        "header": list(request.headers.items()),
        "cookie": [
            tuple(map(unquote, each.split("=", 1)))
            for each in request.headers.get("cookie", "").split("; ")
            if each
        ],
    }
    absent = []
    for parameter in operation.parameters:
        place, name = parameter["in"], parameter["name"]
        name = name.lower() if place == "header" else name
        if place not in pairs or (place == "header" and name in _NOT_PARAMETERS):
            continue
        if place == "path" and f"{{{name}}}" not in operation.path.partition("#")[0]:
            continue
        found = pairs[place] + (pairs["query"] if place == "path" else [])
        if not _check_parameter(document, parameter, name, found):
            if parameter.get("required") is True:
                raise Misfit(f"the {place} parameter {name!r} is missing")
            absent.append(parameter)
    _check_body(document, operation, request)
    return absent


def _variable(document, parameter):
    """Only an enum can tell where one variable ends and the next begins, as in {id}{format}."""
    schema = document.follow(parameter.get("schema", parameter))
    if schema.get("type") == "string" and schema.get("enum"):
        texts = (str(each).replace("/", "\0") for each in schema["enum"])
        return f"({'|'.join(map(re.escape, texts))})"
    return "(.+?)" if parameter.get("allowReserved") else "([^/]+?)"


def _path_values(document, operation, path):
    parts = re.split(r"\{([^{}]*)\}", re.split("[?#]", operation.path)[0])
    described = {each["name"]: each for each in operation.parameters if each["in"] == "path"}
    pattern = "".join(
        _variable(document, described.get(part, {})) if n % 2 else re.escape(unquote(part))
        for n, part in enumerate(parts)
    )
    # An escaped slash is part of a value, so it is decoded last.
    if not (match := re.fullmatch(pattern, unquote(re.sub("(?i)%2F", "\0", path)), re.DOTALL)):
        raise Misfit(f"the path is {path}")
    return [(k, v.replace("\0", "/")) for k, v in zip(parts[1::2], match.groups(), strict=True)]


def _query_values(operation, query):
    """Return the values of the variables in a path's own query, as in /find?q={text}."""
    found, pairs = [], query.split("&")
    for template in operation.path.partition("#")[0].partition("?")[2].split("&"):
        parts = re.split(r"\{([^{}]*)\}", template)
        pattern = "".join("([^=]+)" if n % 2 else re.escape(part) for n, part in enumerate(parts))
        if match := next(filter(None, (re.fullmatch(pattern, each) for each in pairs)), None):
            pairs.remove(match[0])
            found += zip(parts[1::2], map(unquote, match.groups()), strict=True)
    return found


def schema_of(document, parameter):
    if "content" in parameter:
        return next(iter(parameter["content"].values())).get("schema", {})
    return parameter.get("schema", parameter if document.is_swagger else {})


def _check_parameter(document, parameter, name, pairs):
    """Return whether the parameter is there."""
    schema = schema_of(document, parameter)
    readings = list(_readings(document, parameter, name, schema, pairs))
    problems = [document.misfit(each, schema) for each in readings]
    if readings and all(problems):
        raise Misfit(f"the {parameter['in']} parameter {name!r}: {problems[-1]}")
    return bool(readings)


def _readings(document, how, name, schema, pairs):
    """Yield what the pairs may say of one name. Text has no types, so there can be several."""
    place, texts = how.get("in", "query"), [text for key, text in pairs if key == name]
    style = how.get("style", "form" if place in ("query", "cookie") else "simple")
    explode = how.get("explode", style == "form")
    if document.is_swagger:
        style = how.get("collectionFormat", "csv")
        explode = style == "multi"
    if style == "deepObject" and not texts:
        if nested := _nested(name, pairs):
            yield _typed(document, nested, schema)
        return
    if place == "path" and style in ("label", "matrix"):
        texts = [text.removeprefix("." if style == "label" else f";{name}=") for text in texts]
    if place == "path":
        texts = texts[:1]
    repeated = explode and place in ("query", "cookie", "formData")
    if len(texts) == 1:
        yield texts[0]
        with contextlib.suppress(ValueError):
            # JSON is the default for an object in a form. A parameter must ask for it.
            styled = (list, dict) if how.get("in", "formData") != "formData" else list
            if "content" in how or not isinstance(json.loads(texts[0]), styled):
                yield json.loads(texts[0])
        if not repeated:
            items = texts[0].split(_SEPARATORS.get(style, ","))
            members = [each.partition("=")[::2] for each in items]
            members = members if explode else zip(items[::2], items[1::2], strict=False)
            yield _typed(document, dict(members), schema)
            yield _typed(document, items, schema)
            if texts[0].startswith("{"):  # No style says how to write the objects in a list.
                with contextlib.suppress(ValueError):
                    yield json.loads(f"[{texts[0]}]")
    if texts and (repeated or len(texts) > 1):
        yield _typed(document, texts, schema) if repeated else {"repeated": texts}
    is_scalar = _type_of(document, schema) in ("string", "integer", "number", "boolean")
    if not texts and repeated and not is_scalar:
        members = {}
        for key, each in document.properties(schema).items():
            options = list(_readings(document, {}, key, each, pairs))
            if options:
                members[key] = _fitting(document, options, each)
        if not document.properties(schema) and document.follow(schema).get("type") == "object":
            # A map's keys cannot be told from other parameters, so the sweep names them key0, ...
            members = _typed(document, {k: v for k, v in pairs if k.startswith("key")}, schema)
        if members:
            yield members


def _type_of(document, schema):
    schema = document.follow(schema)
    return schema.get("type") if isinstance(schema, dict) else None


def _nested(name, pairs):
    tree = {}
    for key, text in pairs:
        if key.startswith(f"{name}["):
            node, steps = tree, re.findall(r"\[([^\]]*)\]", key[len(name) :])
            for step in steps[:-1]:
                node = node.setdefault(step, {})
            node[steps[-1]] = text
    return tree


def _typed(document, value, schema):
    """Give the texts in a value the types that its schema asks for."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return _fitting(document, [json.loads(value), value][::-1], schema)
        return value
    if isinstance(value, dict) and list(value) == [str(n) for n in range(len(value))] and value:
        value = list(value.values())
    parts = list(document.parts(schema))
    keyword = "items" if isinstance(value, list) else "additionalProperties"
    rest = [part[keyword] for part in parts if isinstance(part.get(keyword), dict)]
    below = {"anyOf": rest} if rest else {}
    if isinstance(value, list):
        return [_typed(document, each, below) for each in value]
    known = document.properties(schema)
    return {key: _typed(document, each, known.get(key, below)) for key, each in value.items()}


def _fitting(document, options, schema):
    return next((each for each in options if not document.misfit(each, schema)), options[-1])


def documented_body(document, operation):
    """Return whether a body is required, and what is said of each media type."""
    if not document.is_swagger:
        body = document.follow(operation.fields.get("requestBody", {}))
        return body.get("required") is True and body.get("content"), body.get("content", {})
    kinds = operation.fields.get("consumes", document.root.get("consumes"))
    own = [each for each in operation.parameters if each["in"] in ("body", "formData")]
    required = any(each.get("required") is True for each in own)
    if not own or own[0]["in"] == "body":
        return required, {kind: each for each in own for kind in kinds or ["application/json"]}
    fields = {each["name"]: each for each in own}
    names = [name for name, each in fields.items() if each.get("required") is True]
    form = {"schema": {"properties": fields, "required": names}, "encoding": fields}
    forms = [kind for kind in kinds or () if "form" in kind] or [_FORM, "multipart/form-data"]
    return required, dict.fromkeys(forms, form)


def described_as(content, content_type):
    """Return what a body's `content` says of the type that was sent."""
    kind = content_type.partition(";")[0].strip().lower()
    ranges = {key: key.partition(";")[0].strip().lower() or "*/*" for key in content}
    offered = [key for key in content if fnmatch(kind, ranges[key])]
    if not offered:
        raise Misfit(f"the body's type {kind} is not one of {list(content)}")
    best = content_type if content_type in content else min(offered, key=lambda key: "*" in key)
    return content[best] or {}


def _check_body(document, operation, request):
    required, content = documented_body(document, operation)
    whole = request.headers.get("content-type")
    if whole is None:
        if required or request.body:
            raise Misfit("the body, or its type, is missing")
        return
    kind = whole.partition(";")[0].strip().lower()
    described = described_as(content, whole)
    schema = described.get("schema", {})
    if kind.endswith(("/json", "+json")):
        value = json.loads(request.body)
        if "json-patch" in kind and len(content) > 1 and not isinstance(value, list):
            raise Misfit("a JSON Patch must be an array")
    elif kind == _FORM and _type_of(document, schema) == "string":
        value = request.body.decode()  # The schema describes the encoded form.
    elif kind == _FORM:
        value = _form(document, described, parse_qsl(request.body.decode(), True))
    elif kind.startswith("multipart/"):
        data = f"content-type: {whole}\r\n\r\n".encode() + request.body
        parts = email.message_from_bytes(data, policy=email.policy.HTTP).iter_parts()
        pairs = [
            (name, part.get_payload(decode=True).decode(errors="replace"))
            for part in parts
            if (name := part.get_param("name", header="content-disposition"))
        ]
        value = _form(document, described, pairs)
    else:
        return
    if problem := document.misfit(value, schema):
        raise Misfit(f"the body: {problem}")


def _form(document, described, pairs):
    known, value = document.properties(described.get("schema", {})), {}
    encoding = described.get("encoding", {})
    for name, schema in known.items():
        how = encoding.get(name, {})
        if "json" in how.get("contentType", ""):
            how = {"content": True}
        styled = how.keys() & {"style", "explode"}
        if not styled and not any(key == name for key, _ in pairs):
            continue
        if options := list(_readings(document, how, name, schema, pairs)):
            value[name] = _fitting(document, options, schema)
    return {key: text for key, text in pairs if key.partition("[")[0] not in known} | value
