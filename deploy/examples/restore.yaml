# A new volume with the contents of the snapshot in snapshot.yaml.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: restored
spec:
  storageClassName: exascaler
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Gi}
  dataSource: {apiGroup: snapshot.storage.k8s.io, kind: VolumeSnapshot, name: dynamic}
---
apiVersion: v1
kind: Pod
metadata:
  name: restored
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
      persistentVolumeClaim: {claimName: restored}
