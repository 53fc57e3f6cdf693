"""The public surface is a promise: a change to it must show in docs/reference.md."""

import inspect
import pkgutil
import subprocess
import sys

import pytest

import mcpipe
from tests import reference
from tests.processes import ROOT
from tests.released import live

TYPED = """
from typing import assert_type
from mcpipe import Answer, Context, Server

server = Server("s")

@server.tool
async def add(a: int) -> int: return a

@server.tool(read_only=True)
def name(a: int) -> str: return ""

@server.resource("x://{n}")
def table(n: int) -> bytes: return b""

@server.prompt
def greet(who: str) -> str: return who

async def main(ctx: Context) -> None:
    assert_type(await add(1), int)
    assert_type(name(1), str)
    assert_type(table(1), bytes)
    assert_type(greet(""), str)
    assert_type((await ctx.elicit("How many?", int)).value, int | None)
    answer = await ctx.elicit("Which number?", int)
    assert_type(2 * answer.value if answer.accepted else 0, int)
    if answer.action == "accept":
        assert_type(answer.value, int)
    name("wrong")

def plain(ctx: Context[list[str]], kept: Answer[int]) -> None:
    assert_type(ctx.lifespan, list[str])
    ctx.sync.progress(1, total=2)
    kept = ctx.sync.elicit("Which number?", int)
"""


def test_names_and_signatures_are_those_of_the_reference():
    assert reference.render() == reference.PAGE.read_text()


def test_the_reference_covers_every_module_that_exports():
    names = ["mcpipe", *(f"mcpipe.{each.name}" for each in pkgutil.iter_modules(mcpipe.__path__))]
    modules = [__import__(name, fromlist="_") for name in names if "__main__" not in name]
    assert {each.__name__ for each in modules if hasattr(each, "__all__")} == set(reference.MODULES)


def test_every_class_and_function_has_a_docstring():
    things = {name: thing for _, named in reference.exports() for name, thing in named.items()}
    defined = {n: t for n, t in things.items() if inspect.isfunction(t) or isinstance(t, type)}
    assert [name for name, thing in defined.items() if not reference.summary(thing)] == []


@pytest.mark.slow
def test_decorators_keep_the_users_types():
    command = [sys.executable, "-m", "mypy", "--config-file=", "--strict", "-c", TYPED]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    errors = [line for line in report.splitlines() if ": error:" in line]
    assert len(errors) == 1, report
    assert 'Argument 1 to "name"' in errors[0]


def test_every_member_that_the_generator_describes_exists():
    things = {name: thing for _, named in reference.exports() for name, thing in named.items()}
    for name, members in reference.DESCRIBED.items():
        holder = live.instance_of(things[name]) or things[name]
        assert [member for member in members if not hasattr(holder, member)] == [], name
