"""An ordinary server that offers skills."""

import functools
import os
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeAlias

from mcpipe.pipeline import tasks
from mcpipe.pipeline.request import Request, Result
from mcpipe.registry.context import Context
from mcpipe.registry.item import Item
from mcpipe.registry.providers import Provider
from mcpipe.routing.catalogue import Entry
from mcpipe.routing.extensions import DIRECTORIES, EXTENSIONS, SKILLS, SKILLS_ID
from mcpipe.routing.methods import RESOURCES
from mcpipe.routing.router import capabilities_for, merged
from mcpipe.server import Server
from mcpipe.skills.folder import load_skills
from mcpipe.skills.items import items_for
from mcpipe.skills.skill import Skill

Hook: TypeAlias = Callable[[Request], Iterable[Skill] | Awaitable[Iterable[Skill]]]


def from_skills(
    source: str | os.PathLike[str] | Iterable[Skill] | Hook, *, name: str = "skills", **options: Any
) -> Server:
    """Return a server for a folder of skills, some `Skill`s, or those that a hook returns.

    A folder is read once, now. A hook gets each `Request`, and may be async. The other options
    are those of `Server`.
    """
    server = Server(name, **options)
    catalogue = server.catalogue

    async def serve(request: Request, entry: Entry) -> Result:
        item: Item = entry.item
        return await item.serve(Context(server, request))

    for row in EXTENSIONS[SKILLS_ID]:
        catalogue.extend(row)
        if row.routes:
            catalogue.responders[row.name] = serve
    offered = capabilities_for(RESOURCES) | {"extensions": {SKILLS_ID: {"directoryRead": True}}}
    catalogue.declared = merged(catalogue.declared, offered)
    if callable(source):
        kinds = (SKILLS, DIRECTORIES, RESOURCES)
        catalogue.add_source(Provider(_providing(source), kinds, catalogue.policy))
    else:
        skills = load_skills(source) if isinstance(source, str | os.PathLike) else source
        for item in items_for(skills, public=True):
            catalogue.put(item.entry(catalogue.policy))
    return server


def _providing(hook: Hook) -> Callable[[Request], Awaitable[list[Item]]]:
    @functools.wraps(hook)
    async def provide(request: Request) -> list[Item]:
        return items_for(await tasks.call(hook, request) or (), public=False)

    return provide
