"""Makes arguments from a tool's input schema, and from nothing else."""

import random
import re
import string
from re import _parser  # The parser of regular expressions has no public name.

import jsonschema_rs

OPTIONAL_LEVELS = 3
_MAX_LEVELS = 24
_FORBIDDEN = (False, {"not": {}})
#: A tool refuses such a value in a path.
_CLIMBING = re.compile(r"(^|/)\.\.?(/|$)")
_PRINTABLE = string.ascii_letters + string.digits + string.punctuation + " "
_CATEGORIES = {"DIGIT": r"\d", "WORD": r"\w", "SPACE": r"\s"}
_UNICODE_CLASSES = {"L": "a-zA-Z", "N": "0-9", "Z": " ", "P": "!-#", "S": "$", "A": "a-zA-Z0-9"}


class Values:
    """`full` also gives optional properties, down to a few levels. Plain texts all differ."""

    def __init__(self, root, *, full, seed=0):
        self._root, self._full, self._random = root, full, random.Random(seed)
        self._count = 0

    def arguments(self):
        return self._value(self._root, 0)

    def _fits(self, schema, value):
        whole = {**schema, "$defs": self._root.get("$defs", {})}
        return jsonschema_rs.is_valid(whole, value, offline=True, validate_formats=False)

    def _value(self, schema, level):
        if not isinstance(schema, dict) or level > _MAX_LEVELS:
            return self._text({})
        if "$ref" in schema:
            return self._value(self._root["$defs"][schema["$ref"].rpartition("/")[2]], level + 1)
        if "const" in schema:
            return schema["const"]
        if "enum" in schema:
            options = sorted(schema["enum"], key=lambda each: each in (None, ""))
            return next((each for each in options if self._fits(schema, each)), None)
        if "anyOf" in schema:
            return self._alternative(schema, level)
        kinds = schema.get("type", [])
        kinds = [kind for kind in ([kinds] if isinstance(kinds, str) else kinds) if kind != "null"]
        if schema.get("type") in ("null", ["null"]):
            return None
        implied = "object" if schema.keys() & {"properties", "required"} else "string"
        match kinds[0] if kinds else "array" if "items" in schema else implied:
            case "object":
                return self._object(schema, level)
            case "array":
                return self._array(schema, level)
            case "boolean":
                return True
            case "integer" | "number":
                return self._number(schema)
        return self._text(schema)

    def _alternative(self, schema, level):
        shared = {key: value for key, value in schema.items() if key != "anyOf"}
        options = [each for each in schema["anyOf"] if each.get("type") != "null"]
        value = None
        for option in options[::-1] if self._full else options:
            if "$ref" in option:
                option = self._root["$defs"][option["$ref"].rpartition("/")[2]]
            both = shared | option
            if "properties" in shared and "properties" in option:
                first, second = shared["properties"], option["properties"]
                both["properties"] = first | {k: first.get(k, {}) | v for k, v in second.items()}
            if "required" in shared:
                both["required"] = shared["required"] + option.get("required", [])
            value = self._value(both, level + ("anyOf" in both))
            if self._fits(schema, value):
                break
        return value

    def _object(self, schema, level):
        properties = {k: v for k, v in schema.get("properties", {}).items() if v not in _FORBIDDEN}
        other = schema.get("additionalProperties")
        names = dict.fromkeys(schema.get("required", ()))
        wanted = len(properties) if self._full and level < OPTIONAL_LEVELS else 0
        if 0 < level < 8 and (properties or other or (level == 1 and other is None)):
            wanted = max(wanted, 1)  # An empty object has no spelling in a query or a form.
        wanted = min(max(wanted, schema.get("minProperties", 0)), schema.get("maxProperties", 999))
        for name in [*properties, *(f"key{n}" for n in range(wanted))]:
            if len(names) < wanted:
                names[name] = None
        return {name: self._value(properties.get(name, other), level + 1) for name in names}

    def _array(self, schema, level):
        first = schema.get("prefixItems", [])
        count = 0 if level > 8 else 2 if level < 2 and not schema.get("uniqueItems") else 1
        count = max(count, schema.get("minItems", 0), len(first))
        count = min(count, schema.get("maxItems", count))
        schemas = [*first, *[schema.get("items", {})] * count][:count]
        return [self._value(each, level + 1) for each in schemas if each is not False]

    def _number(self, schema):
        self._count += 1
        names = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
        bounds = [schema[name] for name in names if name in schema]
        if not bounds:
            return 100 + self._count
        near = [round(bound) + step for bound in bounds for step in (0, 1, -1)]
        options = [100 + self._count, *near, *bounds, sum(bounds) / len(bounds), 0]
        return next((each for each in options if self._fits(schema, each)), 0)

    def _text(self, schema):
        self._count += 1
        if schema.get("contentEncoding") == "base64" and "pattern" not in schema:
            return "AP8A"
        if re.fullmatch(r"\w+/[\w.+-]+", default := str(schema.get("default"))):
            return default  # A media type, which no other keyword describes.
        least, most = int(schema.get("minLength", 0)), int(schema.get("maxLength", 10_000))
        # The signs show whether a value is escaped where it must be. A bare "v2" may be a path.
        plain = f"v{self._count}{'&=+%?#' if self._full else 'x'}".ljust(least, "x")[:most]
        if "pattern" not in schema or self._fits(schema, plain):
            return plain
        pattern = re.sub(r"\\p\{(\w)\w*\}", self._unicode_class, schema["pattern"])
        pattern = re.sub(r"\\x\{(\w+)\}", lambda code: re.escape(chr(int(code[1], 16))), pattern)
        examples = [each for each in schema.get("examples", ()) if isinstance(each, str)]
        try:
            tree = _parser.parse(re.sub(r"\(\?<(?=\w)", "(?P<", pattern))
        except re.error:
            tree = []
        for attempt in range(60):
            text = self._matching(tree, (1, 2, least, attempt, 0)[attempt % 5], attempt >= 50)
            # Look-aheads mostly ask for a password with every kind of character.
            for each in (text, text.ljust(least, "x"), *examples, f"Aa1!{text}".ljust(12, "x")):
                if each and not _CLIMBING.search(each) and self._fits(schema, each):
                    return each
        return plain

    @staticmethod
    def _unicode_class(match):
        before = match.string[: match.start()]
        members = _UNICODE_CLASSES.get(match[1], "a")
        return members if before.rfind("[") > before.rfind("]") else f"[{members}]"

    def _matching(self, tree, repeats, by_look_ahead=False):
        """Return a text that is likely to match. It follows the pattern or its first look-ahead."""
        text = ""
        for operator, operand in tree:
            match str(operator):
                case "LITERAL":
                    text += chr(operand)
                case "ANY" | "NOT_LITERAL":
                    text += self._random.choice("abc")
                case "IN":
                    members = [c for c in _PRINTABLE if _is_in(c, operand)] or ["a"]
                    text += self._random.choice([c for c in members if c.isalnum()] or members)
                case "ASSERT" if by_look_ahead:
                    return text + self._matching(operand[1], repeats)
                case "BRANCH":
                    text += self._matching(self._random.choice(operand[1]), repeats)
                case "SUBPATTERN":
                    text += self._matching(operand[3], repeats)
                case "MAX_REPEAT" | "MIN_REPEAT" | "POSSESSIVE_REPEAT":
                    least, most, inner = operand
                    count = max(least, min(most, repeats))
                    text += "".join(self._matching(inner, 1) for _ in range(count))
        return text


def _is_in(character, members):
    negated = found = False
    for operator, operand in members:
        match str(operator):
            case "NEGATE":
                negated = True
            case "LITERAL":
                found |= ord(character) == operand
            case "RANGE":
                found |= operand[0] <= ord(character) <= operand[1]
            case "CATEGORY":
                *words, kind = str(operand).split("_")
                found |= bool(re.match(_CATEGORIES[kind], character)) != ("NOT" in words)
    return found != negated
