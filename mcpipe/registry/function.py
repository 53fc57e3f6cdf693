"""A user's function, with everything about its signature worked out at registration."""

import functools
import inspect
import sys
import typing
from collections.abc import Callable, Collection
from typing import Any

from mcpipe.protocol.errors import INVALID_PARAMS, InvalidArguments, McpError
from mcpipe.protocol.jsonrpc import Json
from mcpipe.registry import hints, schema, structure, validation
from mcpipe.registry.context import CURRENT, Context, run_in_thread
from mcpipe.registry.hints import NO_DEFAULT, Member


class Function:
    """Raises TypeError, naming the parameter, for a signature that cannot be served."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise TypeError(f"Expected a function, got {function!r}; give a name as name=")
        self._function = function
        body = _body_of(function)
        self.name: str = getattr(body, "__name__", "")
        if self.name == "__call__":
            self.name = type(function).__name__
        if inspect.isgeneratorfunction(body) or inspect.isasyncgenfunction(body):
            raise TypeError(f"{self.name} is a generator; return one result instead")
        self._is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        self._globals = getattr(body, "__globals__", None) or vars(sys.modules[body.__module__])
        self.description, described = hints.documentation(body)
        signature = inspect.signature(function)
        self._returns = signature.return_annotation
        self._contexts: list[str] = []
        self.members: list[Member] = []
        fixed = function.keywords if isinstance(function, functools.partial) else ()
        for parameter in signature.parameters.values():
            if parameter.name not in fixed:
                self._add(parameter, described.get(parameter.name))

    def _add(self, parameter: inspect.Parameter, description: str | None) -> None:
        name, default = parameter.name, parameter.default
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(
                f"{self.name}: parameter {name!r} is {parameter.kind.description}, "
                "but arguments arrive one by one, by name"
            )
        if isinstance(default, hints.Field) or type(default).__name__ == "FieldInfo":
            raise TypeError(f"{self.name}: parameter {name!r}: write Annotated[T, Field(...)]")
        hint = self._resolved(parameter.annotation, f"parameter {name!r}")
        if hints.unwrap(hints.without_none(hint))[0] is Context:
            self._contexts.append(name)
        else:
            self.members.append(Member(name, hint, default is NO_DEFAULT, default, description))

    def _resolved(self, annotation: Any, what: str) -> Any:
        if annotation is NO_DEFAULT:
            return Any
        holder = type("Holder", (), {"__annotations__": {"hint": annotation}})
        try:
            return typing.get_type_hints(holder, self._globals, {}, include_extras=True)["hint"]
        except (NameError, TypeError, SyntaxError, AttributeError) as error:
            raise TypeError(f"{self.name}: cannot resolve the type of {what}: {error}") from None

    @property
    def returns(self) -> Any:
        return self._resolved(self._returns, "the result")

    async def __call__(self, ctx: Context, arguments: Json) -> Any:
        if self._contexts:
            arguments = {**arguments, **dict.fromkeys(self._contexts, ctx)}
        token = CURRENT.set(ctx)
        try:
            if self._is_async:
                return await self._function(**arguments)
            return await run_in_thread(ctx, functools.partial(self._function, **arguments))
        finally:
            CURRENT.reset(token)

    def only_parameter(self, role: str) -> str | None:
        """Return the name of the one parameter, beside the Context, that takes `role`."""
        for extra in self.members[1:]:
            if extra.required:
                raise TypeError(
                    f"{self.name}: parameter {extra.name!r} cannot be filled; "
                    f"the function gets {role} and, if it asks, the Context"
                )
        return self.members[0].name if self.members else None


class Parameters:
    """A function's parameters as a schema, and the way from checked JSON to their values."""

    def __init__(
        self, function: Function, *, omit: Collection[str] = (), ignore_unknown: bool | None = None
    ) -> None:
        self.members = [member for member in function.members if member.name not in omit]
        try:
            derived = schema.for_members(self.members)
            self.schema = validation.InputSchema(
                derived, derived=True, ignore_unknown=ignore_unknown
            )
            self._readers = {
                m.name: read for m in self.members if (read := structure.reader(m.hint))
            }
        except (TypeError, ValueError, NameError) as error:
            culprit = "" if isinstance(error, TypeError) else _first_invalid(self.members)
            raise TypeError(f"{function.name}: {culprit}{error}") from None
        self.schema.nullable = [
            member.name
            for member in self.members
            if not member.required
            and member.default is not None
            and hints.without_none(member.hint) is not member.hint
        ]

    def values(self, checked: Json) -> Json:
        if not self._readers:
            return checked
        values = dict(checked)
        for name, value in checked.items():
            if (read := self._readers.get(name)) and not (
                value is None and name in self.schema.nullable
            ):
                try:
                    values[name] = read(value)
                except Exception as error:
                    raise validation.invalid(structure.problems(error, name)) from error
        return values

    def from_text(self, arguments: Any) -> Json:
        """Read arguments that travel as strings, as those of prompts and URIs do."""
        try:
            return self.values(self.schema.repaired(arguments))
        except InvalidArguments as error:
            raise McpError(INVALID_PARAMS, error.message) from None


def _first_invalid(members: list[Member]) -> str:
    """Name the parameter whose schema does not compile, as with a malformed pattern."""
    for member in members:
        try:
            validation.Schema(schema.for_members([member]))
        except (TypeError, ValueError, NameError):
            return f"parameter {member.name!r}: "
    return ""


def _body_of(function: Any) -> Any:
    """Find the function that holds the name, docstring and globals."""
    while isinstance(function, functools.partial):
        function = function.func
    if not (inspect.isroutine(function) or inspect.isclass(function)):
        function = function if hasattr(function, "__wrapped__") else function.__call__
    return inspect.unwrap(function)
