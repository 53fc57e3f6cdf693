"""Every Python block in the manual runs."""

import functools
import inspect
import logging
import re
import sys
import types

import pytest
import trio

from tests.processes import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.fixture
def module(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.root, "handlers", list(logging.root.handlers))
    monkeypatch.setattr(logging.root, "level", logging.root.level)
    monkeypatch.setitem(sys.modules, "manual", types.ModuleType("manual"))
    return sys.modules["manual"]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_the_blocks_of_a_page_run(page, module, mcp_client):
    text, checks = page.read_text(), {}
    for block in BLOCK.finditer(text):
        source = "\n" * text.count("\n", 0, block.start(1)) + block[1]
        exec(compile(source, str(page), "exec"), vars(module))
        checks |= {v: None for k, v in vars(module).items() if re.match("test_|main$", k)}
    for check in checks:
        if "mcp_client" in inspect.signature(check).parameters:
            trio.run(bounded, functools.partial(check, mcp_client))
        elif inspect.iscoroutinefunction(check):
            trio.run(bounded, check)
        else:
            check()


async def bounded(check):
    with trio.fail_after(60):
        await check()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(
        r"\]\((?!https?:|#)([^)#\s]+)", re.sub(r"(?s)```.*?```", "", page.read_text())
    )
    assert [target for target in targets if not (page.parent / target).exists()] == []
