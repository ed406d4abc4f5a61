# Roles for the people who look after deletions. Each comment says in which workspace to apply and bind the role:
#   kubectl apply -f deploy/roles.yaml
#   kubectl create clusterrolebinding vwgate-on-call --clusterrole vwgate-on-call --group sre
# kcp allows nothing in a workspace without verb "access" on "/" there, so each role has that too.

# In root, for on-call staff and auditors. The verb inspect gives all of vwgate status, vwgate why and vwgate history,
# for every workspace. The role changes nothing, and shows no object's content.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vwgate-on-call
rules:
  - {nonResourceURLs: [/], verbs: [access]}
  - {apiGroups: [tenancy.kcp.io], resources: [workspaces], verbs: [inspect]}
  # For vwgate doctor, and to find the gateway from a kubeconfig that points at kcp.
  - {apiGroups: [core.kcp.io], resources: [shards], verbs: [list]}
  - {apiGroups: [tenancy.kcp.io], resources: [workspacetypes], verbs: [list]}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingadmissionpolicies, validatingadmissionpolicybindings]
    resourceNames: [vwgate-workspaces, vwgate-workspacetypes]
    verbs: [get]
---
# In the parent of the workspaces that may be undeleted.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vwgate-undelete
rules:
  - {nonResourceURLs: [/], verbs: [access]}
  - {apiGroups: [tenancy.kcp.io], resources: [workspaces], verbs: [undelete]}
---
# In each workspace that has a WorkspaceType with vwgate/retain-for or vwgate/retain-children-for.
# Add resourceNames to limit it to some types.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vwgate-purge
rules:
  - {nonResourceURLs: [/], verbs: [access]}
  - {apiGroups: [tenancy.kcp.io], resources: [workspacetypes], verbs: [purge]}
---
# In root. Setting, clearing and listing legal holds, on any workspace.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vwgate-legal-hold
rules:
  - {nonResourceURLs: [/], verbs: [access]}
  - {apiGroups: [tenancy.kcp.io], resources: [workspaces], verbs: [legal-hold]}
---
# In root. Stopping all deletions with vwgate pause, and letting them go on with vwgate resume.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vwgate-pause
rules:
  - {nonResourceURLs: [/], verbs: [access]}
  - {apiGroups: [tenancy.kcp.io], resources: [workspaces], verbs: [pause]}
---
# In root. Deleting past any workspace's guards with vwgate override. It gives no right to patch or delete.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vwgate-override-guards
rules:
  - {nonResourceURLs: [/], verbs: [access]}
  - {apiGroups: [tenancy.kcp.io], resources: [workspaces], verbs: [override-guards]}
---
# In root, for Prometheus. kcp applies the same rule to its own /metrics.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vwgate-metrics
rules:
  - {nonResourceURLs: [/], verbs: [access]}
  - {nonResourceURLs: [/metrics], verbs: [get]}
