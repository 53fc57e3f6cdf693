"""The sweep's command line."""

import click
import trio

from benchmarks.sweep import documents, skills

#: The share of operations whose request with the required arguments must fit.
TARGET = 0.999


@click.group()
def main():
    """Try mcpipe on real OpenAPI documents and skill folders. Nothing leaves this machine."""


@main.command()
@click.argument("paths", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False))
@click.option("--max-schema-bytes", type=click.IntRange(1), help="As for `from_openapi`.")
def openapi(paths, max_schema_bytes):
    """Call every operation of these documents, and print each one whose request does not fit."""
    verdicts, refused = [], 0
    for path in paths:
        own = []
        try:
            own = trio.run(documents.sweep, path, max_schema_bytes)
        except* documents.Refused as errors:
            refused += 1
            click.echo(f"  refused: {path}: {errors.exceptions[0]}")
        verdicts += own
        for each in (each for each in own if each.with_all):
            outcome = "misfit" if each.with_possible else "fits without impossible values"
            said = each.warnings[:2] or "NO WARNING"
            problem = each.with_possible or each.with_all
            click.echo(f"  {outcome}: {path}: {each.operation}: {problem} {said}")
        click.echo(f"{path}: {sum(not each.with_possible for each in own)} of {len(own)} fit")
    fit = sum(not each.with_required for each in verdicts)
    silent = sum(bool(each.with_all) and not each.warnings for each in verdicts)
    counts = {
        "fit with the required arguments": fit,
        "also with all possible ones": sum(not each.with_possible for each in verdicts),
        "also with all": sum(not each.with_all for each in verdicts),
        "do not, and no warning names them": silent,
        "have a schema that is cut": sum(documents.CUT in each.warnings for each in verdicts),
    }
    click.echo(f"{len(paths)} documents, {len(verdicts)} operations, {refused} refused whole:")
    for label, count in counts.items():
        click.echo(f"{count:8} {count / (len(verdicts) or 1):8.3%} {label}")
    raise SystemExit(not verdicts or fit / len(verdicts) < TARGET or silent + refused > 0)


@main.command("skills")
@click.argument("folders", nargs=-1, required=True, type=click.Path(exists=True, file_okay=False))
def skill_folders(folders):
    """Have the official client verify the skills in these folders. Warnings go to stderr."""
    for folder in folders:
        found, verified, files = trio.run(skills.sweep, folder)
        click.echo(f"{folder}: {verified} of {found} skills verified, with {files} files")


if __name__ == "__main__":
    main()
