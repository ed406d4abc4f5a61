"""The fields of a kubeconfig that vwgate reads, and the YAML that they are written in."""

from typing import Any, Literal, TypeVar

import msgspec
import yaml

from authz.users import User, impersonation_headers
from vwgate.errors import UserError

T = TypeVar("T")

Fields = dict[str, Any]


class NamedEntry(msgspec.Struct):
    name: str | int | None = None
    cluster: Fields | None = None
    user: Fields | None = None
    context: Fields | None = None


class KubeconfigFile(msgspec.Struct, rename="kebab"):
    kind: Literal["Config", ""] | None = None
    clusters: list[NamedEntry] | None = None
    users: list[NamedEntry] | None = None
    contexts: list[NamedEntry] | None = None
    current_context: str | int | None = None


class NamedExtension(msgspec.Struct):
    name: str = ""
    extension: Any = None


class ClusterInfo(msgspec.Struct, rename="kebab"):
    server: str = ""
    tls_server_name: str = ""
    insecure_skip_tls_verify: bool = False
    certificate_authority: str = ""
    certificate_authority_data: str = ""
    proxy_url: str = ""
    disable_compression: bool = False
    extensions: list[NamedExtension] = []


class ExecEnvVar(msgspec.Struct):
    name: str
    value: str | None = None


class ExecConfig(msgspec.Struct, rename="camel"):
    command: str
    api_version: str
    args: list[str] = []
    env: list[ExecEnvVar] = []
    install_hint: str = ""
    provide_cluster_info: bool = False
    interactive_mode: str = "IfAvailable"


class AuthProvider(msgspec.Struct):
    name: str = ""
    config: dict[str, str | None] | None = None


class AuthInfo(msgspec.Struct, rename="kebab"):
    token: str = ""
    token_file: str = msgspec.field(default="", name="tokenFile")
    username: str = ""
    password: str = ""
    client_certificate: str = ""
    client_certificate_data: str = ""
    client_key: str = ""
    client_key_data: str = ""
    exec: ExecConfig | None = None
    auth_provider: AuthProvider | None = None
    as_user: str = msgspec.field(default="", name="as")
    as_uid: str = ""
    as_groups: list[str] = []
    as_user_extra: dict[str, list[str] | None] = {}

    @property
    def impersonation(self) -> tuple[tuple[str, str], ...]:
        """The headers that ask for the user in `as`."""
        extra = tuple((key, tuple(values or ())) for key, values in self.as_user_extra.items())
        user = User(self.as_user, self.as_uid, tuple(self.as_groups), extra)
        return tuple(impersonation_headers(user)) if user.name else ()

    @property
    def has_header(self) -> bool:
        return bool(self.token or self.token_file or self.username)

    @property
    def has_certificate(self) -> bool:
        return bool(self.client_certificate or self.client_certificate_data)

    @property
    def plugin(self) -> ExecConfig | None:
        """client-go runs no plugin for a user who has any other credential."""
        return None if self.has_header or self.has_certificate else self.exec


class _GoYaml(yaml.CSafeLoader):
    """Go's parser leaves 2030-01-01, 12:30 and = as text, where PyYAML makes a date, a number and an error of them."""

    def construct_text(self, node: yaml.ScalarNode) -> object:
        return node.value

    def construct_number(self, node: yaml.ScalarNode) -> object:
        if ":" in node.value:
            return node.value
        return self.construct_yaml_int(node) if node.tag.endswith("int") else self.construct_yaml_float(node)


for _tag in ("timestamp", "value"):
    _GoYaml.add_constructor(f"tag:yaml.org,2002:{_tag}", _GoYaml.construct_text)
for _tag in ("int", "float"):
    _GoYaml.add_constructor(f"tag:yaml.org,2002:{_tag}", _GoYaml.construct_number)


def first_document(data: bytes, origin: str) -> object:
    """kubectl reads no further either."""
    try:
        return next(yaml.load_all(data, _GoYaml), None)
    except yaml.MarkedYAMLError as error:  # PyYAML's full message quotes the line, which could hold a token
        line = f" on line {error.problem_mark.line + 1}" if error.problem_mark else ""
        remedy = "; indent with spaces, and put text that starts with a sign in quotes"
        advice = remedy if "cannot start any token" in str(error.problem) else ""
        raise UserError(f"{origin} is not valid YAML or JSON: {error.problem}{line}{advice}") from None
    except yaml.YAMLError:
        raise UserError(f"{origin} is not UTF-8 or UTF-16 text; save it as UTF-8") from None
    except ValueError:
        raise UserError(f"{origin} has a value that only looks like a number; put it in quotes") from None


def typed(fields: Fields, kind: type[T], part: str) -> T:
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        remedy = "correct it"
        if str(error).startswith("Expected `bool`"):
            remedy = "write true or false, without quotes"
        elif str(error).startswith("Expected `str"):
            remedy = "write it as text, in quotes"
        raise UserError(f"the kubeconfig's {part} is not valid: {str(error).replace('$.', '')}; {remedy}") from None
