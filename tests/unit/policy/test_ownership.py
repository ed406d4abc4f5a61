import pytest

from proxy.api.ownership import Proof, confirmed, current_record, is_disputed, proof
from proxy.api.records import State
from tests.support.facts import FREEZING_HOLD, HOLD, A, at, cluster, held, living, retained, workspace

UNDELETING = living(state=State.UNDELETING, uid="old")
LATER = at(-10)


@pytest.mark.parametrize(
    ("found", "claimed", "expected"),
    [
        pytest.param(workspace(), cluster(), Proof(owner=True), id="kcp-s-fields-agree"),
        pytest.param(workspace(), cluster(owner_uid="other"), Proof(), id="the-cluster-names-another"),
        pytest.param(workspace(uid=""), cluster(owner_uid=""), Proof(), id="neither-has-a-uid"),
        pytest.param(workspace(claim="other"), cluster(), Proof(), id="it-claims-another"),
        pytest.param(workspace(mount=True), cluster(living()), Proof(), id="a-mount"),
        pytest.param(workspace(), None, Proof(), id="no-cluster"),
        pytest.param(workspace(living()), None, Proof(signature=True), id="signed-and-no-cluster"),
        pytest.param(workspace(living()), cluster(owner_uid=""), Proof(signature=True), id="signed-and-disowned"),
        pytest.param(workspace(), cluster(living(), owner_uid=""), Proof(copy=True), id="the-copy-names-it"),
        pytest.param(workspace(), cluster(living(uid="old"), owner_uid=""), Proof(), id="the-copy-names-another"),
        pytest.param(
            workspace(spec_as_created=True),
            cluster(UNDELETING, owner_uid="old"),
            Proof(copy=True),
            id="an-undelete-made-it",
        ),
        pytest.param(workspace(), cluster(UNDELETING, owner_uid="old"), Proof(), id="a-tenant-took-the-name"),
        pytest.param(
            workspace(spec_as_created=True, name="x"), cluster(UNDELETING, owner_uid="old"), Proof(), id="another-name"
        ),
        pytest.param(
            workspace(spec_as_created=True), cluster(retained(uid="old"), owner_uid="old"), Proof(), id="no-undelete"
        ),
    ],
)
def test_what_proves_a_claim(found, claimed, expected):
    assert proof(found, claimed) == expected
    assert confirmed(found, claimed).cluster == ("c" if any(expected) else "")


def test_a_claim_that_is_proven_later_gets_its_cluster():
    assert confirmed(workspace(cluster=""), cluster()) == workspace()


@pytest.mark.parametrize(
    ("fields", "named", "disputed"),
    [
        pytest.param({"cluster": "c"}, cluster(), False, id="confirmed"),
        pytest.param({}, cluster(owner_uid="other"), True, id="unconfirmed"),
        pytest.param({"choice": ""}, cluster(), True, id="outranked-by-another"),
        pytest.param({}, None, False, id="no-such-cluster"),
        pytest.param({}, cluster(deleted="2027"), False, id="swept-already"),
        pytest.param({"claim": "", "choice": "", "mount": True}, None, False, id="a-mount-that-names-nothing"),
        pytest.param({"mount": True}, None, True, id="a-mount"),
        pytest.param({"claim": "root:other"}, None, True, id="a-path"),
        pytest.param({"claim": ""}, cluster(), False, id="being-scheduled"),
        pytest.param({"claim": ""}, cluster(owner_uid="other"), True, id="chooses-another-s"),
    ],
)
def test_whether_kcp_would_delete_another_s_cluster(fields, named, disputed):
    assert is_disputed(workspace(**{"cluster": ""} | fields), named) is disputed


@pytest.mark.parametrize(
    ("found", "copy", "expected"),
    [
        pytest.param(None, held(), held(), id="removed-by-force"),
        pytest.param(workspace(cluster=""), held(), None, id="unconfirmed"),
        pytest.param(workspace(), None, None, id="none"),
        pytest.param(workspace(living()), None, living(), id="no-copy"),
        pytest.param(workspace(), held(), held(), id="wiped"),
        pytest.param(workspace(living()), held(changed_at=LATER), held(changed_at=LATER), id="set-back"),
        pytest.param(workspace(living()), held(), living(), id="equally-old"),
        pytest.param(
            workspace(living()), held(changed_at=LATER, uid="old"), living(), id="the-copy-is-of-an-earlier-workspace"
        ),
        pytest.param(workspace(unsigned=held(changed_at=LATER)), retained(), retained(), id="forged"),
        pytest.param(
            workspace(unsigned=living(legal_holds=(HOLD,))), living(), living(), id="a-cleared-hold-is-replayed"
        ),
        pytest.param(
            workspace(unsigned=living(changed_at=LATER, legal_holds=(FREEZING_HOLD, HOLD))),
            retained(legal_holds=(HOLD,)),
            retained(legal_holds=(HOLD, FREEZING_HOLD), changed_at=at(-59.999999)),
            id="unsigned-adds-a-hold",
        ),
        pytest.param(
            workspace(unsigned=held(uid="", purged=True)), None, living(holders=(A,)), id="unsigned-shows-no-step"
        ),
        pytest.param(workspace(), held(uid="old"), living(holders=(A,)), id="nor-does-another-workspace-s-copy"),
        pytest.param(
            workspace(unsigned=living()),
            living(uid="old", legal_holds=(HOLD,)),
            living(legal_holds=(HOLD,), changed_at=at(-59.999999)),
            id="unsigned-drops-no-hold",
        ),
    ],
)
def test_which_record_counts(found, copy, expected):
    assert current_record(found, cluster(copy)) == expected
