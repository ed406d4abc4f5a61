"""`make fuzz`: feeds one parser to atheris. Any error but its own refusal, and any disagreement, is a finding."""

import json
import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["routing", "authz", "proxy", "vwgate", "jsonpatch", "jsonpointer"]):
    from routing.apierrors import StatusError
    from tests.fuzz import annotations, heads, history, requests, stores

SEEDS = requests.SEEDS | heads.SEEDS | annotations.SEEDS | history.SEEDS | stores.SEEDS
# Whole words to splice in, which changes of single bytes would hardly ever spell.
WORDS = """
    /services /terminatingworkspaces /initializingworkspaces /clusters /shards /api/v1 /apis /watch /proxy /namespaces
    /core.kcp.io/v1alpha1 /logicalclusters /cluster /status /terminators /conditions /metadata /- /0 /1 /..
    %2F %2A %3A %25 ---
    &watch= &limit= &continue= &timeoutSeconds= &resourceVersion= &resourceVersionMatch= &sendInitialEvents= &dryRun=
    &allowWatchBookmarks= &labelSelector= &fieldSelector= NotOlderThan Exact metadata.name notin != == true false
    ;as=PartialObjectMetadata List ;q= ;g=meta.k8s.io ;v=v1beta1 application/* 99999999999999999999 1e999 -1 NaN
    null, {}, [], "", 1, "root:a", "root:b", "status": "terminators": "conditions": "type": "metadata": "uid":
    "resourceVersion": "op": "path": "from": "value": \\u0000 \\ud800 !!binary !!set !!timestamp &a *a <<: 2026-13-01
    9999-12-31T23:59:59-23:00 0001-01-01T00:00:00+23:00 "ownerReferences": "generateName":
    Impersonate- Impersonate-Group: Impersonate-Extra- system:masters system:serviceaccount: system:kcp:terminator:
    authorization.kcp.io%2Fwarrant upgrade websocket h2c content-length: transfer-encoding: host: :path: :protocol:
    CONNECT sha256: .tar.zst .age .json
"""


def main(name, corpus, *flags):
    target = next(target for target in SEEDS if target.__name__ == name)
    Path(corpus).mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(SEEDS[target]):
        Path(corpus, f"seed-{number}").write_bytes(seed if isinstance(seed, bytes) else seed.encode())

    words = Path(f"{corpus}.words")
    words.write_text("".join(f"{json.dumps(word)}\n" for word in WORDS.split()))

    def one(data):
        try:
            target(data or b"0")
        except StatusError as refusal:
            if not 400 <= refusal.code < 500:
                raise
            json.dumps(refusal.status(), ensure_ascii=False).encode()  # it must be sendable

    atheris.Setup([sys.argv[0], corpus, "-timeout=2", f"-dict={words}", f"-artifact_prefix={corpus}-", *flags], one)
    atheris.Fuzz()


if __name__ == "__main__":
    if sys.argv[1:]:
        main(*sys.argv[1:])
    else:
        print(*(target.__name__ for target in SEEDS))
