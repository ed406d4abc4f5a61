"""Which living objects are set back to the archive, and what they keep. No I/O."""

from msgspec.structs import replace

from proxy.api.objects import BINDINGS, NAMESPACES, Resource
from routing.requestinfo import CRDS
from vwgate.archive.kinds import EXPORTS, WORKSPACE_TYPES, WORKSPACES
from vwgate.archive.restoring import rewriting
from vwgate.archive.restoring.rewriting import Draft, draft_of
from vwgate.archive.verification import Entry


def is_default(entry: Entry) -> bool:
    """Whether kcp makes such an object in a new workspace. What an initializer makes may be for the new cluster."""
    resource = str(entry.resource)
    return resource == BINDINGS or (resource in (NAMESPACES, "serviceaccounts") and entry.name == "default")


def only_adds(wanted: Draft, live: Draft) -> bool:
    """Whether the live object has nothing that the archived one lacks or has otherwise."""
    pairs = ((wanted.meta.labels, live.meta.labels), (wanted.meta.annotations, live.meta.annotations))
    return live.fields.keys().isdisjoint(rewriting.differences(wanted, live)) and all(
        (own or {}).items() <= (archived or {}).items() for archived, own in pairs
    )


def reason_to_keep(resource: Resource, wanted: Draft, live: Draft, *, by_kind: bool) -> str:
    """Why --overwrite leaves it alone. `by_kind` says that --only named its kind."""
    name = str(resource)
    if name == WORKSPACES or (name == WORKSPACE_TYPES and not only_adds(wanted, live)):
        return "an older one could get a workspace destroyed sooner, so change it with kubectl"
    if name in (CRDS, EXPORTS) and not by_kind:
        return "an older schema could drop data, so it is overwritten only if --only names it"
    return ""


def replacement(wanted: Draft, live: bytes) -> Draft:
    """It keeps its UID, what kcp and the gateway put on it, its guard, and each finalizer, for which someone waits."""
    meta, own = wanted.meta, rewriting.meta_of(live)
    owners = {(owner.get("kind"), owner.get("name")) for owner in meta.owner_references or ()}
    kept = replace(
        own,
        labels=_with_reserved(meta.labels, own.labels),
        annotations=_with_reserved(meta.annotations, own.annotations),
        finalizers=[*dict.fromkeys([*(meta.finalizers or ()), *(own.finalizers or ())])] or None,
        owner_references=[one for one in own.owner_references or () if (one["kind"], one["name"]) in owners] or None,
        managed_fields=None,
    )
    return Draft(kept, wanted.fields)


def changes(resource: Resource, wanted: Draft, live: bytes) -> list[str]:
    """The fields that the replacement would change."""
    new, old = draft_of(resource, replacement(wanted, live).whole(), {}), draft_of(resource, live, {})
    return [
        *rewriting.differences(new, old),
        *["metadata.ownerReferences"] * (new.meta.owner_references != old.meta.owner_references),
        *["status"] * (not rewriting.same_status(new, old)),
    ]


def _with_reserved(archived: dict[str, str] | None, live: dict[str, str] | None) -> dict[str, str] | None:
    reserved = {k: v for k, v in (live or {}).items() if k.startswith("vwgate/") or rewriting.is_reserved(k)}
    return (archived or {}) | reserved or None
