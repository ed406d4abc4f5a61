import random
import socket
import subprocess
import sys

from vwgate.sandbox.processes import free_port

ELSEWHERE = "from vwgate.sandbox.processes import free_port; print(free_port(), flush=True); input()"


def test_a_port_that_another_sandbox_has_yet_to_listen_on_is_not_free(monkeypatch):
    with subprocess.Popen([sys.executable, "-c", ELSEWHERE], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        taken = int(other.stdout.readline())
        draws, draw = [taken], random.SystemRandom().randrange
        monkeypatch.setattr(random.SystemRandom, "randrange", lambda _, *ends: draws.pop() if draws else draw(*ends))
        port = free_port()
        other.communicate(b"\n")
    assert not draws
    assert port != taken
    socket.create_server(("127.0.0.1", port)).close()
