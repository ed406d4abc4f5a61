"""`vwgate serve`."""

from typing import Any

import click

from vwgate.cli.flags import FILE, Duration, examples, kubeconfig_flags, pairs, words

_COUNT = click.IntRange(min=0)


@click.command(
    context_settings={"show_default": True},
    epilog=examples("serve --kubeconfig shard.kubeconfig --tls-cert-file tls.crt --tls-private-key-file tls.key"),
)
@kubeconfig_flags
@click.option(
    "--shard-kubeconfig",
    multiple=True,
    metavar="NAME=FILE",
    callback=pairs,
    help="A kubeconfig for a shard that needs its own credential or URL. Repeatable.",
)
@click.option("--bind-address", default="0.0.0.0", metavar="IP", help="The address to listen on.")
@click.option(
    "--secure-port", default=6443, type=click.IntRange(0, 65535), metavar="PORT", help="The port to listen on."
)
@click.option("--tls-cert-file", required=True, type=FILE, help="The serving certificate, then any intermediates.")
@click.option("--tls-private-key-file", required=True, type=FILE, help="The serving certificate's key.")
@click.option(
    "--client-ca-file", type=FILE, help="Accept client certificates from these CAs: CN is the user, O the groups."
)
@click.option(
    "--requestheader-client-ca-file",
    type=FILE,
    help="Accept identity headers from a front-proxy whose certificate one of these CAs issued itself.",
)
@click.option(
    "--requestheader-allowed-names",
    multiple=True,
    callback=words,
    metavar="NAMES",
    help="The common names that a front-proxy may have. Any, if none is given.",
)
@click.option(
    "--requestheader-username-headers", default="X-Remote-User", metavar="HEADER", help="The header with the user."
)
@click.option("--requestheader-uid-headers", default="X-Remote-Uid", metavar="HEADER", help="The header with the UID.")
@click.option(
    "--requestheader-group-headers", default="X-Remote-Group", metavar="HEADER", help="The header with a group."
)
@click.option(
    "--requestheader-extra-headers-prefix",
    default="X-Remote-Extra-",
    metavar="PREFIX",
    help="How headers with extras begin.",
)
@click.option(
    "--authentication-drop-groups",
    multiple=True,
    callback=words,
    metavar="GROUPS",
    help="Groups to remove from every caller, such as system:masters. A name that ends in * is a prefix.",
)
@click.option("--oidc-issuer-url", metavar="URL", help="Accept ID tokens from this https issuer.")
@click.option("--oidc-client-id", metavar="ID", help="The audience that an ID token must have.")
@click.option("--oidc-ca-file", type=FILE, help="The CAs that sign the issuer's certificate, in place of the system's.")
@click.option("--oidc-username-claim", default="sub", metavar="CLAIM", help="The claim with the user name.")
@click.option(
    "--oidc-username-prefix",
    metavar="TEXT",
    help="Put before user names. Unless the claim is email, the default is the issuer's URL and #. Use - for none.",
)
@click.option("--oidc-groups-claim", metavar="CLAIM", help="The claim with the groups.")
@click.option("--oidc-groups-prefix", default="", metavar="TEXT", help="Put before group names.")
@click.option(
    "--oidc-signing-algs",
    multiple=True,
    default=["RS256"],
    callback=words,
    metavar="ALGS",
    help="The algorithms to accept.",
)
@click.option(
    "--oidc-required-claim",
    multiple=True,
    callback=pairs,
    metavar="CLAIM=VALUE",
    help="A claim that must be present. Repeatable.",
)
@click.option("--allow-status-conditions", is_flag=True, help="Let controllers write their own status conditions.")
@click.option(
    "--lists-from-cache", is_flag=True, help='Answer "most recent" lists from memory, without asking the backend.'
)
@click.option(
    "--list-marker",
    is_flag=True,
    help='Speed up "most recent" lists on a busy shard, at the cost of one small write to that shard for each.',
)
@click.option("--no-holds", is_flag=True, help="Neither place nor lift holds. Needed for a kcp before v0.32.")
@click.option(
    "--paused", is_flag=True, help="Destroy nothing, as after vwgate pause. For the start after a restore of etcd."
)
@click.option(
    "--hold-lift-delay",
    default="30s",
    type=Duration(),
    help="How long a type must have stopped holding or retaining before its workspaces lose that protection.",
)
@click.option(
    "--history", is_flag=True, help="Keep a history of each deletion in root, and lift no hold before it is stored."
)
@click.option(
    "--history-ttl", default="400d", type=Duration(), help="How long to keep it after its last step. 0s for ever."
)
@click.option("--no-guards", is_flag=True, help="Ignore deletion guards, and keep no watches for them.")
@click.option(
    "--cascade-group", multiple=True, metavar="GROUP", help="A group whose members pass if-used guards. Repeatable."
)
@click.option(
    "--webhook-allowed-names",
    multiple=True,
    callback=words,
    metavar="NAMES",
    help="The users as whom API servers call the guards' webhook.",
)
@click.option(
    "--webhook-secret-file",
    type=FILE,
    help="A secret that kcp sends in the webhook's URL, since it can send no credential.",
)
@click.option("--webhook-only", is_flag=True, help="Serve only the guards' webhook, for a plain Kubernetes cluster.")
@click.option(
    "--disable-http2-serving", is_flag=True, help="Serve HTTP/1.1 only, for callers whose headers exceed 64 KiB."
)
@click.option(
    "--request-timeout",
    default="60s",
    type=Duration(),
    help="How long a request may go without progress. Watches are exempt.",
)
@click.option(
    "--max-requests-inflight",
    default=400,
    type=_COUNT,
    metavar="N",
    help="Reads at once, half of them by one user. 0 for no limit.",
)
@click.option("--max-mutating-requests-inflight", default=200, type=_COUNT, metavar="N", help="The same for writes.")
@click.option(
    "--max-watches-per-user", default=4096, type=_COUNT, metavar="N", help="Open watches of one user. 0 for no limit."
)
@click.option(
    "--shutdown-delay-duration",
    default="0s",
    type=Duration(),
    help="How long to go on serving after SIGTERM, while /readyz fails.",
)
@click.option(
    "--audit-log-path", metavar="FILE", help="Append audit events to this file, or to standard output with -."
)
@click.option(
    "--log-level",
    default="info",
    type=click.Choice(["debug", "info", "warning", "error"]),
    help="With debug, every request is logged.",
)
def serve(**flags: Any) -> None:
    """Run the gateway in front of a kcp.

    The kubeconfig must reach the root shard's bare URL as a member of system:masters.
    """
    from vwgate.gateway import run_gateway

    run_gateway(flags)
