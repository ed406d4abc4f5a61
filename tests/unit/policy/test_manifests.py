import json

from proxy.api.records import DELETION_FINALIZER, KCP_FINALIZER
from proxy.deletion.policy.manifests import manifest_of, to_create
from tests.support.facts import living

KIND = {"apiVersion": "tenancy.kcp.io/v1alpha1", "kind": "Workspace"}


def test_an_undelete_keeps_what_users_gave_a_workspace_and_nothing_of_its_deletion():
    own = dict.fromkeys(("vwgate/record", "vwgate/record-signature", "vwgate/status", "kcp.io/cluster"), "x")
    metadata = {
        "name": "n",
        "uid": "u",
        "deletionTimestamp": "2027-01-01T00:00:00Z",
        "ownerReferences": [{"name": "owner"}],
        "annotations": own | {"customer": "7"},
        "labels": {"tenancy.kcp.io/phase": "Deleting", "tier": "gold"},
        "finalizers": ["foregroundDeletion", "example.com/bill", KCP_FINALIZER],
    }
    stored = KIND | {"metadata": metadata, "spec": {"cluster": "c"}, "status": {"phase": "Deleting"}}
    kept = {"name": "n", "annotations": {"customer": "7"}, "labels": {"tier": "gold"}}
    finalizers = {"finalizers": ["example.com/bill", KCP_FINALIZER, DELETION_FINALIZER]}
    assert manifest_of(json.dumps(stored).encode()) == KIND | {"metadata": kept | finalizers, "spec": {"cluster": "c"}}


def test_the_new_workspace_has_no_mount_or_choice_of_cluster_that_a_tenant_added():
    annotations, record = {"internal.tenancy.kcp.io/cluster": "victim", "customer": "7"}, living(name="n-restored")
    manifest = {"metadata": {"name": "n", "annotations": annotations}, "spec": {"cluster": "c", "mount": {}}}
    metadata = {"name": "n-restored", "annotations": {"customer": "7", "vwgate/record": record.encode()}}
    assert to_create(manifest, record) == KIND | {"metadata": metadata, "spec": {"cluster": "c"}}


def test_a_workspace_with_no_labels_annotations_or_finalizers_can_be_undeleted():
    manifest = manifest_of(b'{"metadata": {"name": "n"}, "spec": {}}')
    assert manifest["metadata"]["finalizers"] == [KCP_FINALIZER, DELETION_FINALIZER]
