# Settings that can change on a live volume, from Kubernetes 1.34. The layout holds for files made afterwards.
#
#   oc patch pvc dynamic -p '{"spec": {"volumeAttributesClassName": "exascaler-wide"}}'
apiVersion: storage.k8s.io/v1
kind: VolumeAttributesClass
metadata:
  name: exascaler-wide
driverName: exa.csi.ddn.com
parameters:
  stripeCount: "4"
  stripeSize: 4Mi
  inodeLimit: "100000"
