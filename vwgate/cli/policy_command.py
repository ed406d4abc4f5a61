"""The command that prints the admission policies."""

import click

from vwgate.cli.flags import output_flag


@click.command()
@output_flag()
def policies(output: str | None) -> None:
    """Print admission policies for root, with which kcp protects holds even while no gateway runs.

    It needs no connection. Install them with: vwgate policies | kubectl apply -f -
    """
    from vwgate.cli.output import show_data
    from vwgate.ops.policies import documents, manifest

    if output == "json":
        show_data({"apiVersion": "v1", "kind": "List", "items": documents()}, output)
    else:
        click.echo(manifest().encode(), nl=False)  # kubectl reads UTF-8, whatever the locale is


COMMANDS = (policies,)
