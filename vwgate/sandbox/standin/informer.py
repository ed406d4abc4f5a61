"""Lists and then watches one collection, and reports each change."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import urlencode

from vwgate.sandbox.standin.rest import JSON, ApiError, Doc, RestClient, metadata_accept

_WATCH_SECONDS = 600
_RETRY_SECONDS = 0.2
_ABSENT_RETRY_SECONDS = 1.0  # for an API that this server does not have, and may never have


class ListWatch(NamedTuple):
    path: str
    label_selector: str = ""
    metadata_only: bool = False


class Informer:
    """`handler` gets ADDED, MODIFIED or DELETED, and the object. `items` has changed by then."""

    def __init__(self, client: RestClient, source: ListWatch, handler: Callable[[str, Doc], None]) -> None:
        self.items: dict[tuple[str, str], Doc] = {}  # by namespace and name
        self.version = "0"
        self.synced = asyncio.Event()
        self.attempted = asyncio.Event()  # the first list has ended, well or badly
        self._client = client
        self._source = source
        self._handler = handler

    async def run(self) -> None:
        while True:
            try:
                await self._list()
                while True:
                    await self._watch()
            except ApiError as error:
                self.attempted.set()
                await asyncio.sleep(_ABSENT_RETRY_SECONDS if error.code == 404 else _RETRY_SECONDS)

    def replace(self, documents: list[Doc]) -> None:
        uids = {document["metadata"]["uid"] for document in documents}
        for gone in [old for old in self.items.values() if old["metadata"]["uid"] not in uids]:
            self._remove(gone)
        for document in documents:
            self._store(document)

    async def _list(self) -> None:
        accept = metadata_accept("PartialObjectMetadataList") if self._source.metadata_only else JSON
        listed = await self._client.call("GET", self._target(), accept=accept)
        self.version = listed["metadata"]["resourceVersion"]
        self.replace(listed["items"] or [])
        self.synced.set()
        self.attempted.set()

    async def _watch(self) -> None:
        accept = metadata_accept("PartialObjectMetadata") if self._source.metadata_only else JSON
        target = self._target(
            watch="true", allowWatchBookmarks="true", resourceVersion=self.version, timeoutSeconds=_WATCH_SECONDS
        )
        async for event in self._client.watch(target, accept):
            document = event["object"]
            if event["type"] == "ERROR":
                raise ApiError(document["code"], document["message"])
            self.version = document["metadata"]["resourceVersion"]
            if event["type"] == "DELETED":
                self._remove(document)
            elif event["type"] != "BOOKMARK":
                self._store(document)

    def _target(self, **query: object) -> str:
        return f"{self._source.path}?{urlencode({'labelSelector': self._source.label_selector, **query})}"

    def _store(self, document: Doc) -> None:
        old = self.items.get(_key(document))
        if old is None or old["metadata"]["resourceVersion"] != document["metadata"]["resourceVersion"]:
            self.items[_key(document)] = document
            self._handler("MODIFIED" if old else "ADDED", document)

    def _remove(self, document: Doc) -> None:
        if self.items.pop(_key(document), None):
            self._handler("DELETED", document)


def _key(document: Doc) -> tuple[str, str]:
    return document["metadata"].get("namespace", ""), document["metadata"]["name"]
