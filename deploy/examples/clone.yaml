# A new volume with the contents of the claim in dynamic.yaml.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: clone
spec:
  storageClassName: exascaler
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Gi}
  dataSource: {kind: PersistentVolumeClaim, name: dynamic}
---
apiVersion: v1
kind: Pod
metadata:
  name: clone
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      image: docker.io/library/busybox:1.37
      command: [sh, -ec, "cat /data/greeting; exec sleep inf"]
      volumeMounts:
        - {name: data, mountPath: /data}
  volumes:
    - name: data
      persistentVolumeClaim: {claimName: clone}
