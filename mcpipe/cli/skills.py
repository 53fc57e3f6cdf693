"""`mcpipe skills`."""

from typing import Any

import click

from mcpipe.cli import serving
from mcpipe.server import Server
from mcpipe.skills import from_skills, load_skills


@click.command("skills")
@click.argument("folder", metavar="DIR", type=click.Path(exists=True, file_okay=False))
@serving.flags
def command(folder: str, **flags: Any) -> None:
    """Serve every skill in a folder, at any depth."""

    def build() -> Server:
        try:
            skills = load_skills(folder)
        except (ValueError, OSError) as error:
            raise click.ClickException(str(error)) from None
        if not skills:
            raise click.ClickException(f"There is no skill to serve in {folder}")
        return from_skills(skills)

    serving.serve(build, **flags)
