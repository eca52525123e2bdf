# A directory of the file system as a volume. The driver sets no quota on it and never deletes it.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: exascaler-datasets
spec:
  storageClassName: ""
  accessModes: [ReadWriteMany]
  capacity: {storage: 1Ti} # Kubernetes requires a size; nothing enforces it
  persistentVolumeReclaimPolicy: Retain
  csi:
    driver: exa.csi.ddn.com
    # The config entry, and the directory below that entry's exaFS.
    volumeHandle: exa1:/datasets
    volumeAttributes:
      createStaticDir: "true"
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: static
spec:
  storageClassName: ""
  volumeName: exascaler-datasets
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Ti}
---
apiVersion: v1
kind: Pod
metadata:
  name: static
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      image: docker.io/library/busybox:1.37
      command: [sh, -ec, "ls -l /data; exec sleep inf"]
      volumeMounts:
        - {name: data, mountPath: /data}
  volumes:
    - name: data
      persistentVolumeClaim: {claimName: static}
