"""Kubernetes' label and field selectors."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from routing.apierrors import StatusError, excerpt

MAX_SELECTOR_LENGTH = 16 * 1024

_NAME = re.compile(r"[A-Za-z0-9](?:[-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?")
_DNS_LABEL = r"[a-z0-9](?:[-a-z0-9]*[a-z0-9])?"
_SUBDOMAIN = re.compile(rf"{_DNS_LABEL}(?:\.{_DNS_LABEL})*")
_INTEGER = re.compile(r"[0-9]{1,18}")
_SPACE = r"[ \t\r\n]*+"
_WORD = r"[^ \t\r\n=!(),<>]"
_REQUIREMENT = re.compile(
    rf"{_SPACE}(?:!{_SPACE}(?P<absent>{_WORD}++)|(?P<key>{_WORD}++){_SPACE}"
    rf"(?:(?P<operator>==|!=|=|<|>){_SPACE}(?P<value>{_WORD}*+)|(?P<set>in|notin){_SPACE}\((?P<values>[^()]*+)\))?)"
    rf"{_SPACE}(?:(?P<more>,)|\Z)"
)
_FIELD_TERM = re.compile(r"(?:[^,\\]|\\.|\\\Z)+", re.DOTALL)
_FIELD_OPERATOR = re.compile(r"!=|==|=")
_FIELD_VALUE = re.compile(r"(?:[^\\,=]|\\[\\,=])*")


@dataclass(frozen=True, slots=True)
class Requirement:
    key: str
    operator: str  # in, notin, exists, absent, < or >
    values: tuple[str, ...] = ()

    def matches(self, labels: Mapping[str, str]) -> bool:
        value = labels.get(self.key)
        match self.operator:
            case "in":
                return value in self.values
            case "notin":
                return value not in self.values
            case "exists":
                return value is not None
            case "absent":
                return value is None
        if value is None or not _INTEGER.fullmatch(value):
            return False
        return int(value) > int(self.values[0]) if self.operator == ">" else int(value) < int(self.values[0])


Selector = tuple[Requirement, ...]


def matches(selector: Selector, labels: Mapping[str, str]) -> bool:
    return all(requirement.matches(labels) for requirement in selector)


def parse_label_selector(text: str) -> Selector:
    _check_length(text)
    requirements = []
    position, more = 0, bool(text.strip(" \t\r\n"))
    while more:
        found = _REQUIREMENT.match(text, position)
        if not found:
            raise StatusError(
                400,
                f"unable to parse labelSelector at {excerpt(text[position:])}; "
                "write requirements such as a=b, a!=b, a in (b,c), a or !a, joined by commas",
            )
        requirements.append(_checked(_requirement(found)))
        position, more = found.end(), bool(found["more"])
    return tuple(requirements)


def _requirement(found: re.Match[str]) -> Requirement:
    if found["absent"]:
        return Requirement(found["absent"], "absent")
    if found["set"]:
        return Requirement(found["key"], found["set"], tuple(v.strip(" \t\r\n") for v in found["values"].split(",")))
    if found["operator"]:
        operator = {"=": "in", "==": "in", "!=": "notin"}.get(found["operator"], found["operator"])
        return Requirement(found["key"], operator, (found["value"],))
    return Requirement(found["key"], "exists")


def _checked(requirement: Requirement) -> Requirement:
    prefix, slash, name = requirement.key.rpartition("/")
    bad_prefix = slash and (len(prefix) > 253 or not _SUBDOMAIN.fullmatch(prefix))
    if bad_prefix or not _NAME.fullmatch(name):
        raise StatusError(400, f"unable to parse labelSelector: {excerpt(requirement.key)} is not a label key")
    for value in requirement.values:
        if requirement.operator in "<>" and not _INTEGER.fullmatch(value):
            raise StatusError(400, f"unable to parse labelSelector: < and > need an integer, not {excerpt(value)}")
        if value and not _NAME.fullmatch(value):
            raise StatusError(400, f"unable to parse labelSelector: {excerpt(value)} is not a label value")
    return requirement


def parse_field_selector(text: str) -> Selector:
    _check_length(text)
    requirements = []
    for term in sorted(_FIELD_TERM.findall(text)):  # as in Kubernetes, where RBAC uses the first name after sorting
        operator = _FIELD_OPERATOR.search(term)
        if not operator or not _FIELD_VALUE.fullmatch(value := term[operator.end() :]):
            raise StatusError(400, f"unable to parse fieldSelector at {excerpt(term)}; write field=value")
        key, values = term[: operator.start()], (re.sub(r"\\(.)", r"\1", value),)
        if key or value:
            requirements.append(Requirement(key, "notin" if operator[0] == "!=" else "in", values))
    return tuple(requirements)


def _check_length(text: str) -> None:
    if len(text) > MAX_SELECTOR_LENGTH:
        raise StatusError(400, f"a selector may have {MAX_SELECTOR_LENGTH} characters; send a shorter one")
