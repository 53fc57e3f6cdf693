"""A request body: the schema that a caller sees, and the bytes that the API gets."""

import base64
from typing import Any
from urllib.parse import quote

import attrs
import httpx2

from mcpipe.openapi import media, styles
from mcpipe.openapi.document import Document, field
from mcpipe.openapi.shapes import Shape, Shapes
from mcpipe.protocol import codec
from mcpipe.protocol.errors import quoted
from mcpipe.protocol.jsonrpc import Json
from mcpipe.protocol.model import present
from mcpipe.registry.validation import invalid

_TEXT = {"type": "string"}


def _file_schema(usual_type: str | None = None) -> Json:
    about = {"filename": _TEXT, "content_type": _TEXT | present(default=usual_type)}
    contents = {"text": _TEXT, "base64": _TEXT | {"contentEncoding": "base64"}}
    closed = {"type": "object", "additionalProperties": False}
    objects = [
        closed | {"properties": {key: schema, **about}, "required": [key]}
        for key, schema in contents.items()
    ]
    return {
        "description": "A file: its text, or an object with either `text` or `base64`.",
        "anyOf": [_TEXT, *objects],
    }


_FILE = _file_schema()


class Body:
    """An operation's request body, in the one media type that was chosen for it."""

    def __init__(self, document: Document, shapes: Shapes, source: Json) -> None:
        content = field(source, "content", dict[str, Any]())
        offered, described = _chosen(document, shapes, content)
        self.required = source.get("required") is True
        self.description = document.optional(source, "description", "")
        self.schema: Any = described.get("schema", {})
        self._shapes = shapes
        self._is_file = False
        #: Whether it is a form whose fields the document does not name.
        self._is_free = False
        self._files: set[str] = set()
        self._encoding: dict[str, Json] = {}
        for name, each in document.optional(described, "encoding", dict[str, Any]()).items():
            with document.flaws.tolerated("it is ignored"):
                self._encoding[name] = document.resolved(each, "an encoding")
        self._styles = {
            name: styles.Style.read(document, each, "query")
            for name, each in self._encoding.items()
            if each.keys() & {"style", "explode"}
        }
        shape = shapes.of(self.schema)
        structured = bool(shape.properties) or not {"object", "array"}.isdisjoint(shape.types)
        if not offered.strip():
            document.flaws.warn("the media type of a body is blank; it is read as '*/*'")
            offered = "*/*"
        if media.essence(offered) == "multipart/*":
            offered = media.MULTIPART
        elif "*" in offered:
            offered = media.JSON if structured or media.is_json(offered) else media.BINARY
        self._type = offered
        #: The body's shape, where its fields may stand as arguments of their own.
        self.shape: Shape | None = None
        if media.is_json(offered):
            self.shape = shape
        elif media.is_form(offered):
            if shape.types and "object" not in shape.types:
                document.flaws.warn("the schema of a form is no object; any fields are accepted")
                self.schema, self._is_free = self._free_form_schema(shape), True
            else:
                self.schema = self._form_schema(shape)
            self.shape = shapes.of(self.schema)
        elif media.is_text(offered):
            self.schema = self.schema if shape.types == ["string"] else _TEXT
            self.description = f"{self.description} Sent as {offered}.".lstrip()
        else:
            if shape.properties:
                document.flaws.warn(f"a body of type {quoted(offered)} is taken as a file")
            self.schema, self._is_file = _file_schema(offered), True

    def _free_form_schema(self, shape: Shape) -> Json:
        if media.is_multipart(self._type):
            hint = 'The fields of a form. A file is {"base64": ..., "filename": ...}.'
        else:
            hint = "The fields of a form."
        self.description = f"{self.description} {hint}".lstrip()
        if media.is_multipart(self._type) or "string" not in shape.types:
            return {"type": "object"}
        self.description += " As text, they are written a=1&b=2."
        return {"type": ["string", "object"], **shape.prose}

    def _form_schema(self, shape: Shape) -> Json:
        if media.essence(self._type) == media.FORM:
            return {"allOf": [self.schema], "type": "object"}
        properties, required = self._shapes.fields(shape, "readOnly")
        for name, schema in properties.items():
            part = self._shapes.of(schema)
            many = "array" in part.types
            if _is_file(self._shapes.of(part.below.get("items")) if many else part):
                self._files.add(name)
                properties[name] = {"type": "array", "items": _FILE} if many else _FILE
                if about := part.keywords.get("description"):
                    properties[name] = {**properties[name], "title": about}
        own = {"properties": properties, "required": required, "anyOf": shape.alternatives}
        return {"type": "object", **shape.below, **own}

    def encode(self, value: Any) -> tuple[str, bytes]:
        """Return the content type and the content."""
        if media.is_json(self._type):
            return self._type, codec.encode(value)
        if media.essence(self._type) == media.FORM:
            return self._type, self._form(value).encode()
        if media.is_multipart(self._type):
            return self._multipart(value)
        file = _Upload.read("body", value)
        if media.is_text(self._type):
            return f"{media.essence(self._type)}; charset=utf-8", file.data
        return file.content_type or self._type, file.data

    def disposition(self, value: Any) -> str | None:
        """Return the Content-Disposition that names a body which is one file."""
        if not (self._is_file and isinstance(value, dict) and value.get("filename")):
            return None
        name = styles.text_of(value["filename"])
        if (escaped := styles.escape(name)) == name:
            return f'attachment; filename="{name}"'
        return f"attachment; filename*=UTF-8''{escaped}"

    def _form(self, fields: Json | str) -> str:
        if isinstance(fields, str):
            return quote(fields, safe="&=+%")
        pairs = []
        for name, value in fields.items():
            if value is None:
                continue
            if name in self._styles:
                pairs += self._styles[name].pairs(name, value)
            else:
                pairs += [(name, styles.escape(styles.text_of(v))) for v in self._each(name, value)]
        return styles.query_string(pairs)

    def _each(self, name: str, value: Any) -> list[Any]:
        whole = name not in self._files and media.is_json(self._declared(name) or "")
        return value if isinstance(value, list) and not whole else [value]

    def _declared(self, name: str) -> str | None:
        first = str(self._encoding.get(name, {}).get("contentType", "")).partition(",")[0]
        return first if first and "*" not in first else None

    def _multipart(self, fields: Json) -> tuple[str, bytes]:
        parts: list[tuple[str, tuple[str | None, bytes, str | None]]] = []
        for name, value in fields.items():
            declared = self._declared(name)
            if value is not None and name in self._styles and name not in self._files:
                pairs = self._styles[name].pairs(name, value, str)
                parts += [(key, (None, text.encode(), None)) for key, text in pairs]
                continue
            for item in [] if value is None else self._each(name, value):
                if name in self._files or (self._is_free and _is_upload(item)):
                    file = _Upload.read(name, item)
                    parts.append((name, (file.name, file.data, file.content_type or declared)))
                else:
                    implied = "application/json" if isinstance(item, dict | list) else None
                    parts.append((name, (None, styles.text_of(item).encode(), declared or implied)))
        kind = media.essence(self._type)
        if not parts:
            return f"{kind}; boundary=empty", b"--empty--\r\n"
        request = httpx2.Request("POST", "/", files=parts)
        return request.headers["content-type"].replace(media.MULTIPART, kind), request.read()


def _chosen(document: Document, shapes: Shapes, content: Json) -> tuple[str, Json]:
    """Return the best media type that can carry its own schema, and what is said of it."""

    def described(kind: str) -> Json:
        return document.resolved(content[kind] or {}, "a media type")

    def types(kind: str) -> list[str]:
        return shapes.of(described(kind).get("schema")).types

    def fits(kind: str) -> bool:
        # Kubernetes gives one schema for every kind of patch, but a JSON Patch is an array.
        if media.essence(kind) not in (media.JSON_PATCH, media.MERGE_PATCH):
            return True
        return ("array" in types(kind)) == (media.essence(kind) == media.JSON_PATCH)

    as_json = [kind for kind in content if media.is_json(kind) and fits(kind)]
    kind = media.best(as_json or content)
    if media.is_form(kind) and "*/*" in content and types(kind) == types("*/*") == ["array"]:
        # A form has named fields, so only JSON can carry an array. But files need the form.
        items = shapes.of(described(kind).get("schema")).below.get("items")
        kind = kind if _is_file(shapes.of(items)) else "*/*"
    return kind, described(kind)


def _is_file(shape: Shape) -> bool:
    keywords = shape.keywords
    raw = "contentMediaType" in keywords and "contentEncoding" not in keywords
    return keywords.get("format") == "binary" or (raw and not shape.properties)


def _is_upload(value: Any) -> bool:
    """Where no schema says which fields are files, `base64` or a file's name tells."""
    keys = set(value) - {"content_type"} if isinstance(value, dict) else None
    return keys in ({"base64"}, {"base64", "filename"}, {"text", "filename"})


@attrs.frozen
class _Upload:
    """A file that a caller gave as an argument."""

    data: bytes
    name: str
    content_type: str | None = None

    @classmethod
    def read(cls, argument: str, value: Any) -> "_Upload":
        if not isinstance(value, dict):
            return cls(styles.text_of(value).encode(), argument)
        given = {key: styles.text_of(item) for key, item in value.items()}
        if ("text" in given) == ("base64" in given):  # The schema may have been cut short.
            raise invalid([f"{argument}: needs either text or base64"])
        kind = given.get("content_type", "")
        if not (kind.isascii() and kind.isprintable()):
            raise invalid([f"{argument}.content_type: is not a media type"])
        try:
            data = base64.b64decode("".join(given.get("base64", "").split()), validate=True)
        except ValueError:
            raise invalid([f"{argument}.base64: is not valid base64"]) from None
        data = data or given.get("text", "").encode()
        return cls(data, given.get("filename") or argument, kind.strip() or None)
