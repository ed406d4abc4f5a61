"""What the history of deletions costs etcd, and the gateway that lists it."""

import base64
import hashlib
import ssl
import statistics
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import httpx
import psutil
from msgspec.structs import replace

from authz.patches import MERGE
from proxy.api import history
from proxy.api.decoding import decode
from proxy.api.durations import now
from proxy.api.history import GATEWAY_USER, Archive, ConfigMap, Deletion, HistoryItem, HistoryPage, Outcome, Step
from routing.operations import Operation
from vwgate.archive import layout
from vwgate.sandbox import Sandbox

_TURNS = 3


def measure_history(box: Sandbox, count: int) -> dict[str, float]:
    """The sandbox has a real kcp, and a gateway with --history."""
    gateway = psutil.Process(box.children["gateway"].process.pid)
    with box.client("shard-admin", box.shards[0]) as shard, box.client("shard-admin") as client:
        etcd = _Etcd(box)
        shard.post(history.NAMESPACES, json={"metadata": {"name": history.NAMESPACE}}).raise_for_status()
        empty, memory = etcd.compacted_size(), gateway.memory_info().rss
        with ThreadPoolExecutor(8) as threads:
            names = [*threads.map(lambda number: _write(shard, _typical(number)), range(count))]
        written, compacted, memory_written = etcd.size("dbSize"), etcd.compacted_size(), gateway.memory_info().rss
        one = [_seconds_to_list(client, 1, workspace=_typical(number).path) for number in range(_TURNS)]
        whole = [_seconds_to_list(client, count) for _ in range(_TURNS)]
        return {
            "One entry's value in etcd, bytes": etcd.value_size(names[0]),
            "The largest of ASCII, KB": etcd.value_size(_write(shard, _largest("a"))) / 1e3,
            "The largest of control characters, KB": etcd.value_size(_write(shard, _largest("\1"))) / 1e3,
            "etcd's file grew, MB": (written - empty) / 1e6,
            "Of that, in use after a compaction, MB": (compacted - empty) / 1e6,
            "One workspace's history, s": statistics.median(one),
            "The whole history, s": statistics.median(whole),
            "The gateway's memory before, MB": memory / 1e6,
            "With the entries, MB": memory_written / 1e6,
            "After listing them, MB": gateway.memory_info().rss / 1e6,
        }


def listed(client: httpx.Client, **query: str) -> Iterator[HistoryItem]:
    token = ""
    while True:
        answer = client.get(Operation.HISTORY.target(), params=query | {"continue": token})
        page = decode(answer.raise_for_status().content, HistoryPage)
        if page.unreadable or page.failure:
            raise RuntimeError(f"the history cannot be read or written: {page.unreadable} {page.failure}")
        yield from page.items
        if not (token := page.token):
            return


def _seconds_to_list(client: httpx.Client, expected: int, **query: str) -> float:
    started = time.perf_counter()
    if (found := sum(1 for _ in listed(client, **query))) != expected:
        raise RuntimeError(f"the history has {found} entries for {query}, not {expected}")
    return time.perf_counter() - started


def _typical(number: int) -> Deletion:
    """A deletion, the archiver's release, another release, and the lift."""
    digest, at = hashlib.sha256(b"%d" % number).hexdigest(), now().replace(microsecond=0)
    cluster, account = digest[:16], "system:serviceaccount:platform:"
    url = f"s3://tenant-archives/kcp/{cluster}/{layout.archive_name(at, digest[16:32], encrypted=True)}"
    steps = (
        Step(at, "release", f"{account}archiver", Archive(url, digest).as_reason(), "root:archived"),
        Step(at, "release", f"{account}billing", terminator="root:billed"),
        Step(at, "lift", GATEWAY_USER),
    )
    return Deletion(
        path=f"root:customers:tenant-{number}",
        cluster=cluster,
        type="root:tenant",
        deleted_at=at,
        outcome=Outcome.SWEPT,
        steps=steps,
        uid=str(uuid.uuid4()),
        parent=digest[32:48],
        changed_at=at,
        relayed=("alice@example.com",),
    )


def _largest(character: str) -> Deletion:
    """More of everything than the format keeps. JSON needs six bytes for a control character, and for none more."""
    typical, text = _typical(-ord(character)), character * 10_000
    users = tuple(f"{number}{text}" for number in range(100))
    terminators = (f"{number}{'a' * 10_000}" for number in range(100))
    steps = (
        *(Step(typical.deleted_at, "release", text, text, name) for name in terminators),
        *(Step(typical.deleted_at + timedelta(seconds=n), "legal-hold-cleared", text, text) for n in range(100)),
        typical.steps[-1],
    )
    return replace(typical, path="a" * 10_000, type="a" * 10_000, steps=steps, relayed=users, reviewed=users)


def _write(shard: httpx.Client, deletion: Deletion) -> str:
    """As the gateway does: once when it learns who deleted, and once before the lift. Returns the ConfigMap's name."""
    begun = history.merged(None, replace(deletion, outcome=None, changed_at=None, steps=()), len)
    created = shard.post(history.CONFIG_MAPS, json=history.config_map(begun, None)).raise_for_status()
    patch = history.config_map(history.merged(begun, deletion, len), decode(created.content, ConfigMap))
    path = f"{history.CONFIG_MAPS}/{deletion.name}"
    shard.patch(path, json=patch, headers={"Content-Type": MERGE}).raise_for_status()
    return deletion.name


class _Etcd:
    """The one that the sandbox's kcp embeds."""

    def __init__(self, box: Sandbox) -> None:
        flags = dict(word.partition("=")[::2] for word in box.children["backend"].command)
        secrets = box.directory / "data" / "etcd-server" / "secrets"
        # The server's own certificate: it has its CA's name, so OpenSSL takes it for self-signed.
        self._tls = ssl.create_default_context(cafile=secrets / "peer" / "cert.pem")
        self._tls.load_cert_chain(secrets / "client" / "cert.pem", secrets / "client" / "key.pem")
        self._url = f"https://localhost:{flags['--embedded-etcd-client-port']}/v3"

    def size(self, field: str) -> int:
        return int(self._call("maintenance/status")[field])

    def compacted_size(self) -> int:
        self._call("kv/compaction", revision=self._call("maintenance/status")["header"]["revision"], physical=True)
        return self.size("dbSizeInUse")

    def value_size(self, name: str) -> int:
        key = f"/registry/core/configmaps/root/{history.NAMESPACE}/{name}"
        (found,) = self._call("kv/range", key=base64.b64encode(key.encode()).decode())["kvs"]
        return len(base64.b64decode(found["value"]))

    def _call(self, method: str, **request: object) -> dict:
        answer = httpx.post(f"{self._url}/{method}", json=request, verify=self._tls, trust_env=False, timeout=300)
        return answer.raise_for_status().json()
