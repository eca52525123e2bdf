# A job file, for "exa-mpi run -f job.yaml". rendered.yaml is the same job for kubectl apply.
name: hello
image: localhost/mpi-hello:1 # built from the Containerfile
workers: 2
slots: 2
cpu: 500m
memory: 512Mi
volumes:
  - data:/data
runAsUser: 1041
runAsGroup: 1005
fsGroup: 1005
deadline: 1h
command: [hello, /data/hello.txt]
