# What `vwgate serve --webhook-only` needs on plain Kubernetes. Bind it to the user in the gateway's kubeconfig.
# It reads only metadata, but RBAC cannot say so: this role can read every Secret.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vwgate-guards
rules:
  - {apiGroups: ["*"], resources: ["*"], verbs: [get, list, watch]}
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
