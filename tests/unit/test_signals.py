import signal
import subprocess
import sys

import pytest

# asyncio closes the socket that signals are written to before it removes their handlers.
TWO_SIGNALS = """
import asyncio, signal, sys
from asyncio.selector_events import BaseSelectorEventLoop
from proxy.client.tasks import stop_on_signal

async def main():
    stop = stop_on_signal()
    signal.raise_signal(int(sys.argv[1]))
    await stop.wait()
    print("stopped", flush=True)

close = BaseSelectorEventLoop.close
BaseSelectorEventLoop.close = lambda loop: (close(loop), signal.raise_signal(signal.SIGTERM))
asyncio.run(main())
"""


@pytest.mark.parametrize("first", [signal.SIGTERM, signal.SIGINT])
def test_a_second_signal_while_the_loop_closes_prints_no_traceback(first):
    done = subprocess.run([sys.executable, "-c", TWO_SIGNALS, str(first.value)], capture_output=True, check=False)
    assert (done.stdout, done.stderr) == (b"stopped\n", b"")
