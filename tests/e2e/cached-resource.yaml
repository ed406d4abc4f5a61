# For root: the Size "small", which the APIExport "sizes" offers as a cached resource, and a workspace to bind it in.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: sizes.example.com}
spec:
  group: example.com
  names: {kind: Size, listKind: SizeList, plural: sizes, singular: size}
  scope: Cluster
  versions: [{name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object}}}]
---
apiVersion: apis.kcp.io/v1alpha1
kind: APIResourceSchema
metadata: {name: first.sizes.example.com}
spec:
  group: example.com
  names: {kind: Size, listKind: SizeList, plural: sizes, singular: size}
  scope: Cluster
  versions: [{name: v1, served: true, storage: true, schema: {type: object}}]
---
apiVersion: example.com/v1
kind: Size
metadata: {name: small}
---
apiVersion: v1
kind: Secret
metadata: {name: sizes-identity, namespace: default}
stringData: {key: sizes}
---
apiVersion: cache.kcp.io/v1alpha1
kind: ClusterCachedResource
metadata: {name: sizes}
spec:
  group: example.com
  version: v1
  resource: sizes
  identity: {secretRef: {name: sizes-identity, namespace: default}}
---
apiVersion: apis.kcp.io/v1alpha2
kind: APIExport
metadata: {name: sizes}
spec:
  resources:
    - group: example.com
      name: sizes
      schema: first.sizes.example.com
      storage:
        virtual:
          reference: {apiGroup: cache.kcp.io, kind: ClusterCachedResourceEndpointSlice, name: sizes}
          identityHash: 7c69f3fafb1de73240ddf04c6cb1bd0de86f3335aad885268631bfa5f7503e64 # the SHA-256 of the Secret's key
---
apiVersion: cache.kcp.io/v1alpha1
kind: ClusterCachedResourceEndpointSlice
metadata: {name: sizes}
spec:
  clusterCachedResource: {name: sizes}
  export: {name: sizes}
---
apiVersion: tenancy.kcp.io/v1alpha1
kind: Workspace
metadata: {name: shop}
spec:
  type: {path: root, name: universal}
