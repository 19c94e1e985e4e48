apiVersion: v1
kind: Node
metadata:
  name: plain
  labels: {kubernetes.io/os: linux}
---
apiVersion: v1
kind: Node
metadata:
  name: tainted
  labels: {kubernetes.io/os: linux}
spec:
  taints:
    - {key: storage, effect: NoSchedule}
