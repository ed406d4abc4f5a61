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
        ['vwgate/record', 'vwgate/record-signature', 'vwgate/status', 'internal.tenancy.kcp.io/cluster'].filter(key,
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
    - name: duration
      expression: "'0|([0-9]+([.][0-9]+)?(ns|us|µs|ms|s|m|h|d))+'"
    # Each annotation that a type may have, the pattern of its value, and that pattern in words.
    - name: rules
      expression: >-
        [['vwgate/hold-content', 'true|false', '"true" or "false"'],
        ['vwgate/lift-holds', 'true|false', '"true" or "false"'],
        ['vwgate/include-children', 'true|false', '"true" or "false"'],
        ['vwgate/retain-for', string(variables.duration), 'a duration, such as 7d or 1h30m'],
        ['vwgate/retain-children-for', string(variables.duration), 'a duration, such as 7d or 1h30m'],
        ['vwgate/deadline', string(variables.duration), 'a duration, such as 7d or 1h30m'],
        ['vwgate/stage', '[+-]?[0-9]{1,9}', 'an integer of up to 9 digits'],
        ['vwgate/on-deadline', 'alert|release', '"alert" or "release"']]
    # Only what this write sets is judged, so a mistake from before the policy blocks no other change.
    - name: bad
      expression: >-
        variables.rules.filter(rule,
        rule[0] in variables.new && variables.new[?rule[0]] != variables.old[?rule[0]] &&
        !(size(variables.new[rule[0]]) <= 64 && variables.new[rule[0]].matches('^(' + rule[1] + ')$')))
    # A type can have a guard like any other object, and then it gets the guards' annotations.
    - name: unknown
      expression: >-
        variables.new.filter(key, key.startsWith('vwgate/') && !(key in variables.old) &&
        !variables.rules.exists(rule, rule[0] == key) &&
        !(key in ['vwgate/deletion-proposal', 'vwgate/deletion-approval', 'vwgate/deletion-override']))
    - name: unheld
      expression: >-
        ['vwgate/hold-content', 'vwgate/include-children'].exists(key,
        variables.old[?key].orValue('false') != 'false' && variables.new[?key].orValue('false') == 'false')
    # The old and the new seconds of each retention, added up here because CEL's duration() has no days and ends at
    # 292 years. The gateway reads ".5h" too, and retains for ever if it cannot read a value.
    - name: retentions
      expression: >-
        ['vwgate/retain-for', 'vwgate/retain-children-for'].map(key,
        [variables.old[?key].orValue('0'), variables.new[?key].orValue('0')].map(text,
        text == '0' ? 0.0 :
        size(text) > 64 || !text.matches('^(([0-9]+[.]?[0-9]*|[.][0-9]+)(ns|us|µs|ms|s|m|h|d))+$') ? 1e100 :
        text.findAll('[0-9.]+[^0-9.]+').map(term, double(term.find('[0-9.]+')) * {'ns': 1e-9, 'us': 1e-6, 'µs': 1e-6,
        'ms': 1e-3, 's': 1.0, 'm': 60.0, 'h': 3600.0, 'd': 86400.0}[term.find('[^0-9.]+')]).sum()))
    # The factor allows for rounding, by which 66m is less than 1.1h.
    - name: shortened
      expression: variables.retentions.exists(seconds, seconds[1] < seconds[0] * 0.999999999999)
    # A type has the retention of each type that it extends. A policy cannot read those, so any of them may retain.
    - name: baseRemoved
      expression: >-
        request.operation == 'UPDATE' && oldObject.?spec.?extend != object.?spec.?extend &&
        oldObject.?spec.?extend.?with.orValue([]).exists(base, !(base in object.?spec.?extend.?with.orValue([])))
  validations:
    - expression: size(variables.unknown) == 0
      reason: Invalid
      messageExpression: >-
        'the annotation ' + string(variables.unknown[0]) + ' must be one that vwgate knows: ' +
        variables.rules.map(rule, rule[0]).join(', ')
    - expression: size(variables.bad) == 0
      reason: Invalid
      messageExpression: "'the annotation ' + variables.bad[0][0] + ' must be ' + variables.bad[0][2]"
    - expression: >-
        variables.old[?'vwgate/lift-holds'].orValue('') == 'true' ||
        !(variables.unheld || variables.shortened || variables.baseRemoved)
      reason: Forbidden
      messageExpression: >-
        'this could end the holds of this type or shorten its retention, and kcp would then destroy the content of ' +
        'its deleted workspaces sooner. If you mean that, first run "kubectl annotate --overwrite workspacetype ' +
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
