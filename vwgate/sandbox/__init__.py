"""A gateway and a backend on loopback, for trying vwgate and for testing controllers."""

from vwgate.sandbox.sandbox import Sandbox

__all__ = ["Sandbox"]
