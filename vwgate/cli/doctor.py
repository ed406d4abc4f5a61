"""`vwgate doctor`."""

import sys
from typing import TYPE_CHECKING

import click

from vwgate.cli.flags import audience_flags, audience_of, connected, examples, output_flag

if TYPE_CHECKING:
    from vwgate.kubeconfig import Connection


@click.command(epilog=examples("doctor", "doctor --terminator root:archive"))
@audience_flags
@output_flag("wide")
@connected
async def doctor(connection: "Connection", terminator: str | None, initializer: str | None, output: str | None) -> None:
    """Check the connection, kcp, the holds, the history, the grants and the types, with a remedy for each failure."""
    from vwgate.cli.output import show, show_data, styled
    from vwgate.ops.doctor.checks import examine

    findings = await examine(connection, audience_of(terminator, initializer))
    if not show_data({"items": findings}, output):
        for finding in findings:
            show(styled(f"{finding.result:7}", finding.result), styled(f"{finding.check:16}{finding.detail}"))
            if finding.remedy:
                show(" " * 23, styled(f"Remedy: {finding.remedy}"))
    sys.exit(int(any(finding.fails for finding in findings)))
