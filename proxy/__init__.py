"""The server, and the kcp client that it shares with the commands. See docs/contribute/architecture.md."""
