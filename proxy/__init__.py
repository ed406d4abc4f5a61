"""The server, and the kcp client that it shares with the commands. docs/architecture.md explains its folders."""
