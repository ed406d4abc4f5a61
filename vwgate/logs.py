"""Logging: JSON lines for machines, plain lines on a terminal."""

import logging
import sys
from typing import Any

import structlog


def configure_logging(level: str = "info") -> None:
    renderer: Any = (
        # Locals in a traceback could be tokens.
        structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback, repr_native_str=True)
        if sys.stderr.isatty()
        else structlog.processors.JSONRenderer()
    )
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            renderer,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )
    # Other libraries stay at warning whatever the level: their debug lines quote headers and bodies.
    logging.basicConfig(level=logging.WARNING)
