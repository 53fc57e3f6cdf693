"""Writes shapes out as one self-contained schema of bounded size.

The budget goes, in this order:

1. To the essentials (see `levels`) of the root's fields, which are all listed. If even these
   do not fit, the deepest are reduced to their type. A quarter of the budget is there for them
   even if the list of fields has taken it all.
2. To deeper optional fields, breadth first. Each is listed with its essentials or not at all, so
   that a caller who follows the schema writes a valid value. One that is not listed is accepted.
3. To descriptions. Up to half is kept back from step 2 for those of the root's fields.

`$ref` is used for cycles alone.
"""

from collections import deque
from typing import Any, NamedTuple

from mcpipe.openapi import naming
from mcpipe.openapi.levels import MAX_LEVELS, Levels
from mcpipe.openapi.shapes import Shape
from mcpipe.protocol.jsonrpc import Json


class _Outline(NamedTuple):
    """A schema that has only its type so far, and the shape to fill it from."""

    node: Json
    shape: Shape
    above: tuple[Shape, ...]
    #: How many of the shapes above describe the same value.
    same: int
    #: Whether no optional property lies on the way from the root.
    required: bool


class Inliner:
    """Writes one schema with its references inlined, as deep as its budget of bytes allows."""

    def __init__(self, levels: Levels, budget: int) -> None:
        self._levels = levels
        self._shapes = levels.shapes
        #: How many bytes are left. The root's own level may take it below zero.
        self.budget = budget
        #: Whether rules or fields, and whether descriptions, were left out for want of bytes.
        self.is_cut = self.lacks_prose = False
        self._names: dict[Shape, str] = {}
        self._definitions: Json = {}
        self._required: deque[_Outline] = deque()
        self._optional: deque[_Outline] = deque()
        #: Objects whose optional fields are still to be listed.
        self._partial: deque[_Outline] = deque()
        self._filled: list[_Outline] = []

    def write(self, shape: Shape) -> Json:
        """The root's own level is written whatever it costs."""
        root: Json = {}
        quarter = self.budget // 4
        self._fill(_Outline(root, shape, (), 0, True))
        if self._partial:
            self._list_arguments(self._partial.pop())
        overdraft = max(0, quarter - self.budget)
        self.budget += overdraft
        top = sum(each.shape.prose_cost for each in (*self._required, *self._optional))
        reserved = max(0, min(top, self.budget // 2))
        self._fill_outlines()
        while self._partial:
            self._list_optional(self._partial.popleft(), reserved)
        for outline in sorted(self._filled, key=lambda each: len(each.above)):
            self._explain(outline)
        self.budget -= overdraft
        return root | {"$defs": self._definitions} if self._definitions else root

    def _fill_outlines(self) -> None:
        while queue := self._required or self._optional:
            node, shape, above, _, required = outline = queue.popleft()
            if shape in above or (above and shape in self._names):
                node.clear()
                node["$ref"] = f"#/$defs/{self._define(shape, required)}"
            elif len(above) < MAX_LEVELS and self._levels.of(shape).cost <= max(self.budget, 0):
                self._fill(outline)
            else:
                self.is_cut = True

    def _list_arguments(self, outline: _Outline) -> None:
        level, above = self._levels.of(outline.shape), (outline.shape,)
        for name, cost in level.optional.items():
            self.budget -= cost
            shape = self._shapes.of(level.fields[name])
            outline.node["properties"][name] = self._outline(shape, above, 0, False)

    def _list_optional(self, outline: _Outline, reserved: int) -> None:
        """List those of an object's optional fields that leave `reserved` bytes."""
        node, level = outline.node, self._levels.of(outline.shape)
        listed, above = node["properties"], (*outline.above, outline.shape)
        for name, cost in level.optional.items():
            if (spare := self.budget - reserved - cost) >= 0:
                shape = self._shapes.of(level.fields[name])
                if shape in self._names or self._levels.essential_cost(shape) <= spare:
                    self.budget -= cost
                    listed[name] = self._outline(shape, above, 0, False)
                    self._fill_outlines()
                    continue
            del listed[name]
        if len(listed) < len(level.fields):
            self.is_cut = node["additionalProperties"] = True
            if not listed:
                del node["properties"], node["additionalProperties"]

    def _explain(self, outline: _Outline) -> None:
        if outline.shape.prose_cost <= max(self.budget, 0):
            self.budget -= outline.shape.prose_cost
            outline.node.update(outline.shape.prose)
        else:
            self.lacks_prose = True

    def _define(self, shape: Shape, required: bool) -> str:
        if shape not in self._names:
            name = self._names[shape] = naming.unique(shape.name, self._definitions)
            self._definitions[name] = self._outline(shape, (), 0, required)
        return self._names[shape]

    def _outline(self, shape: Shape, above: tuple[Shape, ...], same: int, required: bool) -> Json:
        types = shape.types
        node: Json = {"type": shape.keywords["type"]} if types else {}
        if "array" in types:
            items = self._shapes.of(shape.below.get("items"))
            is_uniform = items.types and not shape.prefix_items
            node["items"] = {"type": items.keywords["type"]} if is_uniform else {}
        # An argument's own rules, and those of its items, come before any deep structure.
        is_near = len(above) == 1 or (len(above) == 2 and "array" in above[1].types)
        queue = self._required if required or is_near else self._optional
        queue.append(_Outline(node, shape, above, same, required))
        return node

    def _fill(self, outline: _Outline) -> None:
        node, shape, above, same, needed = outline
        level, above = self._levels.of(shape), (*above, shape)
        self.budget -= level.cost

        def child(schema: Any) -> Any:
            return schema is not False and self._outline(self._shapes.of(schema), above, 0, needed)

        node |= level.rules
        if shape.prose:
            self._filled.append(outline)
        if level.fields:
            # An optional field gets its place now, so that the document's order is kept.
            node["properties"] = {
                name: None if name in level.optional else child(schema)
                for name, schema in level.fields.items()
            }
        if level.optional:
            self._partial.append(outline)
        if level.required:
            node["required"] = level.required
        for key, schema in shape.below.items():
            node[key] = schema is True or child(schema)
        if shape.prefix_items:
            node["prefixItems"] = [child(schema) for schema in shape.prefix_items]
        if shape.alternatives:
            others = [self._shapes.of(schema) for schema in shape.alternatives]
            # Alternatives that lead back to the same value's schema would be checked without end.
            if not any(each in above[-1 - same :] for each in others):
                node["anyOf"] = [self._outline(each, above, same + 1, needed) for each in others]
