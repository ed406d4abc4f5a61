"""Reading kubeconfigs by client-go's rules, and keeping the credential in them current."""

from vwgate.kubeconfig.context import Context
from vwgate.kubeconfig.loader import Connection, GatewayConnection
from vwgate.kubeconfig.source import KubeconfigCredentialSource

__all__ = ["Connection", "Context", "GatewayConnection", "KubeconfigCredentialSource"]
