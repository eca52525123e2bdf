# Sets up LNet and loads the Lustre client on each node where KMM has loaded the network's module.
#
# KMM cannot do this part. Loading the client starts LNet with whatever network it finds, and KMM's pods
# are not on the host's network. Nothing here runs when a pod stops, so it is safe to change or delete.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: exascaler-lnet
  namespace: openshift-kmm
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: exascaler-lnet
  namespace: openshift-kmm
rules:
  - {apiGroups: [security.openshift.io], resources: [securitycontextconstraints], resourceNames: [privileged], verbs: [use]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: exascaler-lnet
  namespace: openshift-kmm
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: exascaler-lnet}
subjects:
  - {kind: ServiceAccount, name: exascaler-lnet, namespace: openshift-kmm}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: exascaler-lnet
  namespace: openshift-kmm
spec:
  selector:
    matchLabels:
      app: exascaler-lnet
  template:
    metadata:
      labels:
        app: exascaler-lnet
    spec:
      serviceAccountName: exascaler-lnet
      automountServiceAccountToken: false
      hostNetwork: true
      priorityClassName: system-node-critical
      terminationGracePeriodSeconds: 1
      nodeSelector:
        kmm.node.kubernetes.io/openshift-kmm.exascaler-lnet.ready: ""
      tolerations:
        - operator: Exists
      initContainers:
        - name: setup
          image: MODULE_IMAGE
          envFrom:
            - configMapRef: {name: exascaler-lnet}
          command:
            - sh
            - -euc
            - |
              lnetctl lnet configure
              if ! lnetctl net show --net "$LNET_NETWORK" | grep -q 'nid:'; then
                lnetctl net add --net "$LNET_NETWORK" --if "$LNET_INTERFACES"
              fi
              # The kernel would look for the later ones on the host, which does not have them.
              modprobe --dirname /opt --all lustre mgc osc
              lnetctl net show
          securityContext:
            privileged: true
            runAsUser: 0
          resources:
            requests: {cpu: 10m, memory: 16Mi}
          terminationMessagePolicy: FallbackToLogsOnError
      containers:
        - name: idle
          image: MODULE_IMAGE
          command: [sleep, infinity]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            runAsUser: 65532
          resources:
            requests: {cpu: 1m, memory: 8Mi}
