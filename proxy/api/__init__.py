"""kcp's objects as the gateway reads and writes them: paths, names and parsed forms. No I/O."""
