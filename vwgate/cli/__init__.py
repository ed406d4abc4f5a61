"""The `vwgate` command. Modules here import only click at the top, so that --help answers at once."""

import click

from vwgate.cli import (
    archive,
    archives,
    backup,
    diff,
    doctor,
    guards,
    history,
    kubeconfig,
    legal_hold,
    pause,
    policies,
    purge,
    release,
    restore,
    run,
    sandbox,
    serve,
    status,
    undelete,
    unhold,
    why,
)
from vwgate.cli.flags import examples
from vwgate.cli.group import Commands


@click.command(epilog=examples("completion bash > ~/.local/share/bash-completion/completions/vwgate"))
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print the script for shell completion."""
    from click.shell_completion import shell_complete

    shell_complete(main, {}, "vwgate", "_VWGATE_COMPLETE", f"{shell}_source")


@click.group(
    cls=Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    sections={
        "Try it": [sandbox.demo, sandbox.sandbox],
        "Install and uninstall": [serve.serve, policies.policies, unhold.unhold],
        "Find out what is wrong": [status.status, why.why, history.history, doctor.doctor],
        "Undo, stop or hasten a deletion": [
            undelete.undelete,
            pause.pause,
            pause.resume,
            legal_hold.legal_hold,
            release.release,
            purge.purge,
        ],
        "Run a controller": [run.run, kubeconfig.kubeconfig],
        "Back up and restore": [archive.archive, backup.backup, archives.archives, diff.diff, restore.restore],
        "Delete a guarded object": [
            guards.preview,
            guards.propose,
            guards.proposals,
            guards.approve,
            guards.reject,
            guards.override,
        ],
        "Set up a shell": [completion],
    },
)
@click.version_option(package_name="vwgate", prog_name="vwgate", message="%(prog)s %(version)s")
def main() -> None:
    """A gateway for kcp that keeps a deleted workspace's data until its controllers have cleaned up."""
