"""The one error type. Every refusal is raised as a StatusError and rendered as a Kubernetes Status."""

from collections.abc import Mapping
from typing import Any

_REASONS = {
    400: "BadRequest",
    401: "Unauthorized",
    403: "Forbidden",
    404: "NotFound",
    405: "MethodNotAllowed",
    406: "NotAcceptable",
    409: "Conflict",
    410: "Expired",
    413: "RequestEntityTooLarge",
    415: "UnsupportedMediaType",
    422: "Invalid",
    429: "TooManyRequests",
    431: "RequestEntityTooLarge",
    503: "ServiceUnavailable",
    504: "Timeout",
}
_MAX_EXCERPT = 200


class StatusError(Exception):
    """A failure with its HTTP code. The message tells the caller what to do about it."""

    def __init__(self, code: int, message: str, details: Mapping[str, Any] | None = None, reason: str = "") -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.details = dict(details or {})
        self.reason = reason or _REASONS.get(code, "InternalError")

    def status(self) -> dict[str, Any]:
        return {
            "kind": "Status",
            "apiVersion": "v1",
            "metadata": {},
            "status": "Failure",
            "message": self.message,
            "reason": self.reason,
            "details": self.details,
            "code": self.code,
        }


class DiscoveryError(StatusError):
    """kubectl meets this one in discovery, where it hides an error's message. So it is sent as a Warning too."""


def excerpt(value: object) -> str:
    """Quotes, escapes and shortens a value from a caller, so that it is safe to put in a message."""
    text = ascii(value)
    return text if len(text) <= _MAX_EXCERPT else text[:_MAX_EXCERPT] + "..."


def unavailable(message: str) -> StatusError:
    return StatusError(503, message, {"retryAfterSeconds": 1})


def too_many(message: str) -> StatusError:
    return StatusError(429, message, {"retryAfterSeconds": 1})


def expired(why: str) -> StatusError:
    return StatusError(410, f"too old resource version: {why}; list again and watch from the list's version")


def invalid(field: str, problem: str, *, kind: str, group: str = "meta.k8s.io", name: str = "") -> StatusError:
    """A 422 for one field. It names the field twice, as kubectl prints the causes and client-go prints the message."""
    cause = {"reason": "FieldValueInvalid", "field": field, "message": problem}
    details = {"name": name, "group": group, "kind": kind, "causes": [cause]}
    return StatusError(422, f'{kind}.{group} "{name}" is invalid: {field}: {problem}', details)
