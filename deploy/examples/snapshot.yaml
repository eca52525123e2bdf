# A snapshot of the claim in dynamic.yaml. It is a copy, not a point in time: pause the writers first.
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshotClass
metadata:
  name: exascaler
driver: exa.csi.ddn.com
deletionPolicy: Delete
---
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshot
metadata:
  name: dynamic
spec:
  volumeSnapshotClassName: exascaler
  source:
    persistentVolumeClaimName: dynamic
