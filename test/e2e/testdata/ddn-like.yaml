# Objects with the names and the habits of DDN's OpenShift install: one account for everything, one controller that
# elects no leader, no fsGroupPolicy, the node's socket under plugins_registry. This project's image stands in for DDN's.
# What DDN's file leaves without a namespace is in "elsewhere", as after an apply from another project.
apiVersion: v1
kind: List
items:
  - apiVersion: storage.k8s.io/v1
    kind: CSIDriver
    metadata: {name: exa.csi.ddn.com}
    spec: {attachRequired: false}
  - apiVersion: v1
    kind: ServiceAccount
    metadata: {name: sa-driver, namespace: openshift-kmm}
  - apiVersion: v1
    kind: ServiceAccount
    metadata: {name: sa-driver, namespace: elsewhere}
  - apiVersion: security.openshift.io/v1
    kind: SecurityContextConstraints
    metadata: {name: sa-driver}
    users: ["system:serviceaccount:openshift-kmm:sa-driver"]
    allowPrivilegedContainer: true
    allowHostDirVolumePlugin: true
    allowHostNetwork: true
    allowHostPorts: true
    allowHostPID: true
    allowHostIPC: true
    readOnlyRootFilesystem: false
    allowedCapabilities: []
    defaultAddCapabilities: []
    requiredDropCapabilities: []
    priority: 0
    volumes: ["*"]
  - apiVersion: rbac.authorization.k8s.io/v1
    kind: Role
    metadata: {name: sa-driver, namespace: elsewhere}
    rules: [{apiGroups: [security.openshift.io], resources: [securitycontextconstraints], resourceNames: [sa-driver], verbs: [use]}]
  - apiVersion: rbac.authorization.k8s.io/v1
    kind: RoleBinding
    metadata: {name: sa-driver, namespace: elsewhere}
    roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: sa-driver}
    subjects: [{kind: ServiceAccount, name: sa-driver}]
  - apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRole
    metadata: {name: exascaler-driver-role}
    rules: [{apiGroups: ["", storage.k8s.io, snapshot.storage.k8s.io], resources: ["*"], verbs: ["*"]}]
  - apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRoleBinding
    metadata: {name: exascaler-driver-role-binding}
    roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: exascaler-driver-role}
    subjects:
      - {kind: ServiceAccount, name: sa-driver, namespace: openshift-kmm}
      - {kind: ServiceAccount, name: sa-driver, namespace: elsewhere}
  - apiVersion: apps/v1
    kind: Deployment
    metadata: {name: exascaler-csi-controller, namespace: openshift-kmm}
    spec:
      selector: {matchLabels: {app: exascaler-csi-controller}}
      template:
        metadata: {labels: {app: exascaler-csi-controller}}
        spec:
          serviceAccountName: sa-driver
          hostNetwork: true
          securityContext: {runAsUser: 0}
          containers:
            - name: csi-provisioner
              image: PROVISIONER_IMAGE
              args: [--csi-address=/csi/csi.sock, --volume-name-prefix=pvc-exa, --strict-topology, --immediate-topology=false]
              volumeMounts: [{name: socket, mountPath: /csi}]
            - name: driver
              image: localhost/exascaler-csi:dev
              args: [--nodeid=controller, --role=controller, "--endpoint=unix://csi/csi.sock"]
              securityContext: {privileged: true}
              volumeMounts:
                - {name: socket, mountPath: /csi}
                - {name: config, mountPath: /config}
                - {name: local, mountPath: /var/lib/exascaler-csi/local}
          volumes:
            # The very place where the new node plugin puts its socket.
            - {name: socket, hostPath: {path: /var/lib/kubelet/plugins/exa.csi.ddn.com, type: DirectoryOrCreate}}
            - {name: config, secret: {secretName: exascaler-csi-file-driver-config}}
            - {name: local, hostPath: {path: /var/lib/exascaler-csi/local}}
  - apiVersion: apps/v1
    kind: DaemonSet
    metadata: {name: exascaler-csi-node, namespace: elsewhere}
    spec:
      selector: {matchLabels: {app: exascaler-csi-node}}
      template:
        metadata: {labels: {app: exascaler-csi-node}}
        spec:
          serviceAccountName: sa-driver
          hostNetwork: true
          securityContext: {runAsUser: 0}
          containers:
            - name: driver-registrar
              image: REGISTRAR_IMAGE
              args: [--csi-address=/csi/csi.sock, --kubelet-registration-path=/var/lib/kubelet/plugins_registry/exa.csi.ddn.com/csi.sock]
              volumeMounts:
                - {name: socket, mountPath: /csi}
                - {name: registration, mountPath: /registration}
            # Its client mounts are inside the container and end with it. Only the pods' mounts are left to the next plugin.
            - name: driver
              image: localhost/exascaler-csi:dev
              args: [--nodeid=$(NODE), --role=node, "--endpoint=unix:///csi/csi.sock"]
              env: [{name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}]
              securityContext: {privileged: true}
              volumeMounts:
                - {name: socket, mountPath: /csi}
                - {name: config, mountPath: /config}
                - {name: local, mountPath: /var/lib/exascaler-csi/local}
                - {name: kubelet, mountPath: /var/lib/kubelet, mountPropagation: Bidirectional}
          volumes:
            - {name: socket, hostPath: {path: /var/lib/kubelet/plugins_registry/exa.csi.ddn.com, type: DirectoryOrCreate}}
            - {name: registration, hostPath: {path: /var/lib/kubelet/plugins_registry}}
            - {name: kubelet, hostPath: {path: /var/lib/kubelet}}
            - {name: config, secret: {secretName: exascaler-csi-file-driver-config}}
            - {name: local, hostPath: {path: /var/lib/exascaler-csi/local}}
