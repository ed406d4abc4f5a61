"""Choosing the form of a LogicalCluster reply from the Accept headers."""

from collections.abc import Iterator
from typing import NamedTuple

from routing.apierrors import StatusError, excerpt

_JSON = ("application/json", "application/*", "*/*")
_YAML = "application/yaml"
_MAX_CLAUSES = 64


class Form(NamedTuple):
    """The form in which a client wants LogicalClusters: whole, as a Table, or as metadata only."""

    kind: str = ""  # Table, PartialObjectMetadata, or empty for the object itself
    api_version: str = ""
    include: str = ""  # what a Table's rows carry: None, Metadata or Object
    yaml: bool = False


def negotiate(accept: str, *, is_list: bool, is_watch: bool = False, include_object: str = "") -> Form:
    """The first form in the Accept header that the gateway can serve. Raises 406 if there is none."""
    form = _first_served(accept, is_list, include_object) if accept.strip() else Form()
    if form.yaml and is_watch:  # as in Kubernetes, even if JSON comes next
        raise StatusError(406, "a watch cannot be YAML; put application/json first in Accept")
    return form


def _first_served(accept: str, is_list: bool, include_object: str) -> Form:
    for media_type, parameters in _by_preference(accept):
        if not (yaml := media_type == _YAML) and media_type not in _JSON:
            continue
        kind, group, version = (parameters.get(key, "") for key in ("as", "g", "v"))
        if not (kind or group or version):
            return Form(yaml=yaml)
        if group != "meta.k8s.io" or version not in ("v1", "v1beta1"):
            continue
        if kind == "Table":
            if include_object not in ("", "None", "Metadata", "Object"):
                raise StatusError(400, f"includeObject must be None, Metadata or Object, not {excerpt(include_object)}")
            return Form(kind, f"{group}/{version}", include_object or "Metadata", yaml)
        if kind == "PartialObjectMetadata" + ("List" if is_list else ""):
            return Form("PartialObjectMetadata", f"{group}/{version}", yaml=yaml)
    raise StatusError(
        406,
        "LogicalClusters are served as JSON or YAML: whole, as a Table or as metadata; add application/json to Accept",
    )


def accepts_gzip(accept_encoding: str) -> bool:
    return any(coding == "gzip" for coding, _ in _by_preference(accept_encoding))


def _by_preference(header: str) -> Iterator[tuple[str, dict[str, str]]]:
    """The header's values and their parameters: highest quality first, then the most specific, then as written."""
    clauses: list[tuple[float, int, int, str, dict[str, str]]] = []
    for clause in header.split(",", _MAX_CLAUSES)[:_MAX_CLAUSES]:
        value, *rest = clause.split(";")
        parameters = {key.strip(): text.strip() for key, _, text in (part.partition("=") for part in rest)}
        try:
            quality = float(parameters.get("q", "1"))
        except ValueError:
            continue
        if quality > 0:
            clauses.append((-quality, value.count("*"), len(clauses), value.strip().lower(), parameters))
    return ((value, parameters) for *_, value, parameters in sorted(clauses))
