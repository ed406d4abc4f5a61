# Admission policies that keep holds in force while no gateway runs. Apply them in the root workspace:
#   vwgate policies | kubectl apply -f -
# They then apply to the Workspaces and WorkspaceTypes of every workspace. Remove them with:
#   kubectl delete validatingadmissionpolicybindings,validatingadmissionpolicies -l vwgate/policy=true
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: vwgate-workspaces
  labels:
    vwgate/policy: "true"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [tenancy.kcp.io]
        apiVersions: ["*"]
        resources: [workspaces]
        operations: [CREATE, UPDATE, DELETE]
  matchConditions:
    # The control plane is the gateway and kcp's own controllers. Its DELETEs are checked like anyone's,
    # because kcp deletes the children of a deleted workspace as system:masters.
    - name: a-delete-or-not-the-control-plane
      expression: >-
        request.operation == 'DELETE' || !request.userInfo.?groups.orValue([]).exists(group, group in [
        'system:masters', 'system:kcp:logical-cluster-admin', 'system:kcp:external-logical-cluster-admin',
        'system:kcp:tenancy:workspace-bootstrapper'])
  variables:
    # A CREATE is judged as a change from nothing, and a DELETE as no change.
    - name: old
      expression: "oldObject == null ? dyn({}) : oldObject"
    - name: new
      expression: "object == null ? oldObject : object"
    - name: finalizers
      expression: variables.new.metadata.?finalizers.orValue([])
    - name: removed
      expression: >-
        variables.old.?metadata.?finalizers.orValue([]).filter(name,
        name in ['vwgate/hold', 'vwgate/deletion', 'core.kcp.io/logicalcluster'] && !(name in variables.finalizers))
    # kcp copies the last of these to spec.cluster, and deletes the cluster that it names with the Workspace.
    - name: edited
      expression: >-
        ['vwgate/record', 'vwgate/status', 'internal.tenancy.kcp.io/cluster'].filter(key,
        variables.old.?metadata.?annotations[?key] != variables.new.metadata.?annotations[?key])
    - name: scheduled
      expression: >-
        !variables.old.?spec.?mount.hasValue() && (variables.old.?spec.?cluster.orValue('') != '' ||
        variables.old.?metadata.?annotations[?'internal.tenancy.kcp.io/cluster'].hasValue())
  validations:
    # kcp spares a deleted Workspace's cluster only while the Workspace has kcp's own finalizer and another.
    - expression: >-
        request.operation != 'DELETE' || has(oldObject.metadata.deletionTimestamp) ||
        ('vwgate/deletion' in variables.finalizers &&
        (!variables.scheduled || 'core.kcp.io/logicalcluster' in variables.finalizers))
      reason: Forbidden
      message: >-
        this Workspace cannot be deleted yet, because the vwgate gateway has not protected it with the finalizers
        vwgate/deletion and core.kcp.io/logicalcluster. Try again in a few seconds. If this lasts, ask kcp's operator
        to check that the gateway runs, and without --no-holds
    - expression: size(variables.removed) == 0
      reason: Forbidden
      messageExpression: >-
        'only kcp and the vwgate gateway may remove the finalizer ' + string(variables.removed[0]) +
        '. If your manifest has metadata.finalizers, take that field out, run ' +
        '"kubectl apply set-last-applied -f FILE", and apply it again. ' +
        'To see what a deletion waits for, run "vwgate why"'
    - expression: size(variables.edited) == 0
      reason: Forbidden
      messageExpression: >-
        'only kcp and the vwgate gateway may add, change or remove the annotation ' + variables.edited[0] +
        '. Leave it as it is, and out of your manifest'
    - expression: "!variables.scheduled || !variables.new.?spec.?mount.hasValue()"
      reason: Forbidden
      message: spec.mount cannot be added to a Workspace that has a cluster. Create another Workspace for the mount
    # kcp checks this itself, except on a mount.
    - expression: variables.old.?spec.?cluster.orValue('') == variables.new.?spec.?cluster.orValue('')
      reason: Forbidden
      message: only kcp and the vwgate gateway may set or change spec.cluster
---
# While a binding of this name exists, the gateway keeps vwgate/deletion on every Workspace.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: vwgate-workspaces
  labels:
    vwgate/policy: "true"
spec:
  policyName: vwgate-workspaces
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: vwgate-workspacetypes
  labels:
    vwgate/policy: "true"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [tenancy.kcp.io]
        apiVersions: ["*"]
        resources: [workspacetypes]
        operations: [CREATE, UPDATE, DELETE]
  matchConditions:
    # kcp sweeps a workspace's types with a deletecollection, which has no name. Its garbage collector, which a
    # tenant can point at a type with an owner reference, deletes by name and is checked.
    - name: not-a-sweep
      expression: >-
        request.operation != 'DELETE' || request.?name.orValue('') != '' ||
        !('system:masters' in request.userInfo.?groups.orValue([]))
    # kcp rewrites its built-in types when it starts, and would never become ready if that were refused.
    - name: not-the-bootstrap
      expression: "!('system:kcp:tenancy:workspace-bootstrapper' in request.userInfo.?groups.orValue([]))"
  variables:
    - name: old
      expression: "oldObject == null ? {} : oldObject.metadata.?annotations.orValue({})"
    - name: new
      expression: "object == null ? {} : object.metadata.?annotations.orValue({})"
    # Only what this write sets is judged, so a bad value from before the policy blocks no other change.
    - name: bad
      expression: >-
        [['vwgate/hold-content', 'true|false', '"true" or "false"'],
        ['vwgate/lift-holds', 'true|false', '"true" or "false"'],
        ['vwgate/include-children', 'true|false', '"true" or "false"'],
        ['vwgate/retain-for', '0|([0-9]+([.][0-9]+)?(ns|us|µs|ms|s|m|h|d))+', 'a duration, such as 7d or 1h30m'],
        ['vwgate/deadline', '0|([0-9]+([.][0-9]+)?(ns|us|µs|ms|s|m|h|d))+', 'a duration, such as 7d or 1h30m'],
        ['vwgate/stage', '[+-]?[0-9]{1,9}', 'an integer of up to 9 digits'],
        ['vwgate/on-deadline', 'alert|release', '"alert" or "release"']].filter(rule,
        rule[0] in variables.new && variables.new[?rule[0]] != variables.old[?rule[0]] &&
        !(size(variables.new[rule[0]]) <= 64 && variables.new[rule[0]].matches('^(' + rule[1] + ')$')))
    - name: zero
      expression: "'^(0|(0+([.]0+)?(ns|us|µs|ms|s|m|h|d))+)$'"
    - name: ends
      expression: >-
        (variables.old[?'vwgate/hold-content'].orValue('false') != 'false' &&
        variables.new[?'vwgate/hold-content'].orValue('false') == 'false') ||
        (!variables.old[?'vwgate/retain-for'].orValue('0').matches(variables.zero) &&
        variables.new[?'vwgate/retain-for'].orValue('0').matches(variables.zero))
  validations:
    - expression: size(variables.bad) == 0
      reason: Invalid
      messageExpression: "'the annotation ' + variables.bad[0][0] + ' must be ' + variables.bad[0][2]"
    - expression: "!variables.ends || variables.old[?'vwgate/lift-holds'].orValue('') == 'true'"
      reason: Forbidden
      messageExpression: >-
        'this would end the holds or the retention of this type, and kcp would then destroy the content of its ' +
        'deleted workspaces. If you mean that, first run "kubectl annotate --overwrite workspacetype ' +
        string(oldObject.metadata.name) + ' vwgate/lift-holds=true"'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: vwgate-workspacetypes
  labels:
    vwgate/policy: "true"
spec:
  policyName: vwgate-workspacetypes
  validationActions: [Deny]
