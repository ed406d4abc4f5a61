import asyncio

import pytest
from aiohttp import web

from proxy.http import listener

LARGE = b"x" * 2**25  # more than the kernel buffers


@pytest.fixture
async def ask(monkeypatch):
    """Sends one request to a listener with this handler, and reads nothing."""
    monkeypatch.setattr(listener, "HEAD_SECONDS", 0.5)
    opened = []

    async def send(handler):
        serving = listener.Listener(handler, handler_cancellation=True)
        server = await asyncio.get_running_loop().create_server(serving, "127.0.0.1", 0)
        reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
        opened.extend((server, writer))
        writer.write(b"GET / HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n")
        await reader.readuntil(b"\r\n\r\n")
        return serving, reader

    yield send
    for each in opened:
        each.close()


async def test_a_client_that_never_reads_a_finished_answer_is_cut_off(ask):
    async def finished(_request):
        return web.Response(body=LARGE)

    serving, reader = await ask(finished)
    async with asyncio.timeout(10):
        while serving.connections:
            await asyncio.sleep(0.05)
    assert len(await reader.read()) < len(LARGE)


async def test_a_stream_is_left_to_its_handler_s_deadline(ask):
    async def streaming(request):
        response = web.StreamResponse(headers={"Content-Length": str(len(LARGE))})
        await response.prepare(request)
        await response.write(LARGE)
        return response

    _, reader = await ask(streaming)
    await asyncio.sleep(2.5 * listener.HEAD_SECONDS)
    assert len(await reader.read()) == len(LARGE)
