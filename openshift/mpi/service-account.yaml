# Lets the MPI jobs of one project choose their UID and groups, which OpenShift refuses by default.
# Whoever can create pods in the project can then use any UID but 0. A cluster administrator runs:
#
#   oc apply -n PROJECT -f service-account.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: exa-mpi
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: exa-mpi-nonroot
rules:
  - apiGroups: [security.openshift.io]
    resources: [securitycontextconstraints]
    resourceNames: [nonroot-v2]
    verbs: [use]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: exa-mpi-nonroot
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: exa-mpi-nonroot
subjects:
  - kind: ServiceAccount
    name: exa-mpi
