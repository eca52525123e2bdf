apiVersion: v2
name: exascaler-csi
description: An independent CSI driver for Lustre and DDN EXAScaler file systems
type: application
version: 0.1.0
kubeVersion: ">=1.26.0-0"
keywords: [csi, lustre, exascaler, storage]
