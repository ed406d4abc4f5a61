# The admission webhook, which enforces the guards and tells the history who deleted a Workspace.
# Put in the gateway's URL, and its CA in base 64. In kcp, end each URL with /<the secret in --webhook-secret-file>.
# docs/install/webhook.md has the steps.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: vwgate-guards
webhooks:
  - name: deletes.guards.vwgate.example.com
    clientConfig:
      url: https://vwgate.example.com/vwgate/admission
      caBundle: ""
    rules:
      - {operations: [DELETE], apiGroups: ["*"], apiVersions: ["*"], resources: ["*"]}
    # No object selector: the guard may be on something that the target would take with it.
    # The gateway lets these pass anyway. Leaving them out here keeps them working while it is down.
    matchConditions:
      - name: not-the-control-plane
        expression: >-
          !(request.userInfo.username in ["system:apiserver", "system:kube-controller-manager",
              "system:serviceaccount:kube-system:generic-garbage-collector",
              "system:serviceaccount:kube-system:namespace-controller"]
            || (has(request.userInfo.groups) && request.userInfo.groups.exists(group,
              group in ["system:kcp:logical-cluster-admin", "system:kcp:external-logical-cluster-admin"])))
          || (has(request.userInfo.extra) && request.userInfo.extra.exists(key,
            key in ["authentication.kcp.io/cluster-name", "authentication.kcp.io/scopes"]))
      # A second DELETE can make an object that was to orphan its dependents take them with it.
      - name: not-terminating
        expression: >-
          !has(oldObject.metadata.deletionTimestamp)
          || (has(oldObject.metadata.finalizers) && "orphan" in oldObject.metadata.finalizers)
      # The garbage collector does not watch Events, so deleting one takes nothing with it.
      - name: not-an-unguarded-event
        expression: >-
          !(request.resource.resource == "events" && request.resource.group in ["", "events.k8s.io"])
          || (has(oldObject.metadata.labels) && "vwgate/guard" in oldObject.metadata.labels)
    admissionReviewVersions: [v1]
    sideEffects: NoneOnDryRun # the history keeps the user
    failurePolicy: Fail
    timeoutSeconds: 30
  - name: writes.guards.vwgate.example.com
    clientConfig:
      url: https://vwgate.example.com/vwgate/admission
      caBundle: ""
    rules:
      - {operations: [CREATE, UPDATE], apiGroups: ["*"], apiVersions: ["*"], resources: ["*", "*/status", "*/finalize"]}
    matchConditions:
      - name: marked
        expression: >-
          [object, oldObject].exists(o, o != null && has(o.metadata) && (
            (has(o.metadata.labels) && "vwgate/guard" in o.metadata.labels)
            || (has(o.metadata.annotations) && o.metadata.annotations.exists(key, key.startsWith("vwgate/deletion-")))))
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    timeoutSeconds: 10
  # The history must hear of every DELETE of a Workspace, or a forged review could be the only one that it has.
  # These are the ones that the first entry leaves out. They are never refused, and go on while the gateway is down.
  - name: control-plane.guards.vwgate.example.com
    clientConfig:
      url: https://vwgate.example.com/vwgate/admission
      caBundle: ""
    rules:
      - {operations: [DELETE], apiGroups: [tenancy.kcp.io], apiVersions: ["*"], resources: [workspaces]}
    matchConditions:
      - name: the-control-plane
        expression: >-
          (request.userInfo.username in ["system:apiserver", "system:kube-controller-manager",
              "system:serviceaccount:kube-system:generic-garbage-collector",
              "system:serviceaccount:kube-system:namespace-controller"]
            || (has(request.userInfo.groups) && request.userInfo.groups.exists(group,
              group in ["system:kcp:logical-cluster-admin", "system:kcp:external-logical-cluster-admin"])))
          && !(has(request.userInfo.extra) && request.userInfo.extra.exists(key,
            key in ["authentication.kcp.io/cluster-name", "authentication.kcp.io/scopes"]))
      - name: not-terminating
        expression: "!has(oldObject.metadata.deletionTimestamp)"
    admissionReviewVersions: [v1]
    sideEffects: NoneOnDryRun
    failurePolicy: Ignore
    timeoutSeconds: 3
