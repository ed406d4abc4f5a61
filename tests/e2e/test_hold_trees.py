"""Ancestors wait, so the types, grants and APIs that a child's terminator needs are still there."""

from tests.support.kcp import release
from tests.support.side_by_side import side_by_side
from tests.support.tenancy import DELETION, UNIVERSAL, eventually


@side_by_side
def test_an_org_with_the_type_waits_for_each_terminator_of_a_workspace_two_levels_down(tenancy):
    org = tenancy.create().fill()
    holder, later = tenancy.holder(inside=org.cluster), tenancy.new_type(inside=org.cluster, terminator=True)
    team = tenancy.create(parent=org.cluster)
    child = tenancy.protected(tenancy.new_type(holder, later, inside=org.cluster), parent=team.cluster)
    direct, plain = tenancy.protected(holder, parent=org.cluster), tenancy.create(parent=org.cluster)
    for ancestor in (org, team):
        ancestor.await_protection()
    org.delete()
    child.await_turn(holder)
    tenancy.outwait_a_lift()
    assert org.condition == team.condition == ("True", "WaitingForChildren")
    for workspace in (direct, child):
        workspace.assert_held(holder)
        workspace.release(holder)

    child.await_turn(later)
    tenancy.outwait_a_lift()
    for ancestor in (org, team):
        ancestor.assert_intact()
    child.release(later)
    for workspace in (plain, direct, child, team, org):
        workspace.finish()


@side_by_side
def test_a_parents_holder_comes_first_and_a_child_that_is_forced_away_is_still_awaited(tenancy):
    of_parent, of_child = tenancy.holder(), tenancy.holder()
    parent = tenancy.protected(tenancy.new_type(of_parent, UNIVERSAL))
    child = tenancy.protected(of_child, parent=parent.cluster)
    parent.delete()
    parent.assert_held(of_parent)
    assert "deletionTimestamp" not in child.get()["metadata"]
    parent.release(of_parent)
    child.await_turn(of_child)
    child.patch(finalizers=None)
    assert child.get() is None
    tenancy.outwait_a_lift()
    parent.assert_intact()
    child.finish(of_child)
    parent.finish()


@side_by_side
def test_an_org_waits_for_a_held_workspace_whose_parent_kcp_sweeps_early(tenancy):
    org = tenancy.create().fill()
    holder, team = tenancy.holder(inside=org.cluster), tenancy.create(parent=org.cluster)
    child = tenancy.protected(holder, parent=team.cluster)
    for ancestor in (org, team):
        ancestor.await_protection()
    team.delete_cluster()
    child.await_turn(holder)
    team.delete()
    org.delete()
    eventually(lambda: DELETION not in team.finalizers, "the lift")
    tenancy.outwait_a_lift()
    org.assert_intact()
    child.finish(holder)
    org.finish()


@side_by_side
def test_a_parent_is_let_go_when_its_last_protected_child_has_gone(tenancy):
    parent = tenancy.create()
    child = tenancy.held(holder := tenancy.holder(), parent=parent.cluster)
    parent.await_protection()
    child.finish(holder)
    eventually(lambda: DELETION not in parent.finalizers, "the lift")
    parent.delete()
    parent.finish()


@side_by_side
def test_a_type_that_is_swept_with_an_unrelated_workspace_lifts_nothing(tenancy):
    home = tenancy.create()
    holder = tenancy.holder(inside=home.cluster)
    held, living = tenancy.held(holder), tenancy.protected(holder)
    home.delete()
    home.await_gone()
    tenancy.outwait_a_lift()
    living.delete()
    for workspace in (held, living):
        workspace.await_turn(holder, tenancy.master)  # the controller's grant went with the type
        workspace.assert_intact()
        release(tenancy.master, holder, workspace.cluster)
    for workspace in (held, living):
        workspace.finish()
