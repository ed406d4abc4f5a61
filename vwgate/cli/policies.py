"""The command that prints the admission policies."""

import click

from vwgate.cli.flags import examples, output_flag


@click.command(epilog=examples("policies | kubectl apply -f -"))
@output_flag()
def policies(output: str | None) -> None:
    """Print admission policies for root, with which kcp protects holds even while no gateway runs.

    It needs no connection.
    """
    from vwgate.cli.output import show_data
    from vwgate.ops.policies import documents, manifest

    if output == "json":
        show_data({"apiVersion": "v1", "kind": "List", "items": documents()}, output)
    else:
        click.echo(manifest().encode(), nl=False)  # kubectl reads UTF-8, whatever the locale is
