"""The rows that each protocol extension adds to the method table, by the extension's id."""

from collections.abc import Mapping

from mcpipe.routing.methods import Kind, Method, Route, uris

SKILLS_ID = "io.modelcontextprotocol/skills"

SKILLS = Kind("skills", "skill", "uri", "uri")
DIRECTORIES = Kind("directories", "directory", "uri", "uri")

EXTENSIONS: Mapping[str, tuple[Method, ...]] = {
    SKILLS_ID: (
        Method(
            name="skills/list",
            lists=SKILLS,
            renames=uris("skills.*.resources.*.uri"),
            cacheable=True,
        ),
        Method(
            name="skills/get",
            routes=(Route(SKILLS, "uri"),),
            renames=uris("skill.uri", "skill.resources.*.uri"),
            cacheable=True,
        ),
        Method(
            name="resources/directory/read",
            routes=(Route(DIRECTORIES, "uri"),),
            renames=uris("resources.*.uri"),
            cacheable=True,
        ),
    ),
}
