# A job file, for "exa-mpi run -f job.yaml". rendered.yaml is the same job for oc apply.
# It runs under a site's own UID, on two named nodes. Without the IDs and the service account, OpenShift assigns a UID.
name: hello
image: localhost/mpi-hello:1 # built from deploy/examples/mpi/Containerfile
nodes: [node-1, node-2]
slots: 2
tolerations:
  - cray.nnf.node=true:NoSchedule
volumes:
  - data:/data
serviceAccount: exa-mpi # from service-account.yaml
runAsUser: 1041
runAsGroup: 1005
fsGroup: 1005
supplementalGroups: [2001, 2002]
deadline: 1h
command: [hello, /data/hello.txt]
