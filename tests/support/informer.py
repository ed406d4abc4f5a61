"""A client that keeps a view as client-go's reflector does."""

import threading
from contextlib import suppress

import httpx

from tests.support.kcp import LC, Watch, at, name_of


class Informer:
    def __init__(self, clients, terminator):
        self.view, self.ever_seen, self.lists = set(), set(), 0
        self._clients, self._url, self._stop = clients, at(terminator) + LC, threading.Event()
        self._thread = threading.Thread(target=self._run)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join()

    def _run(self):
        version, turn = None, 0
        while not self._stop.wait(0.05):
            client = self._clients[(turn := turn + 1) % len(self._clients)]
            with suppress(httpx.HTTPError):
                version = version or self._list(client)
                version = self._watch(client, version)

    def _list(self, client):
        answer = client.get(self._url).raise_for_status().json()
        self.view = {name_of(item) for item in answer["items"]}
        self.ever_seen |= self.view
        self.lists += 1
        return answer["metadata"]["resourceVersion"]

    def _watch(self, client, version):
        watch = Watch(client, self._url, resourceVersion=version, allowWatchBookmarks="true", timeoutSeconds=1)
        for event in iter(watch.next, None) if watch.response.is_success else ():
            if event["type"] == "ERROR":
                return None
            version = event["object"]["metadata"]["resourceVersion"]
            if event["type"] == "DELETED":
                self.view = self.view - {name_of(event["object"])}
            elif event["type"] != "BOOKMARK":
                self.view = self.view | {name_of(event["object"])}
                self.ever_seen |= self.view
        return version
