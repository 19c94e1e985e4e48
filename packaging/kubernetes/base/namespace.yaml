apiVersion: v1
kind: Namespace
metadata:
  name: ipoibd
  labels:
    # The other levels forbid the host's network and NET_ADMIN.
    pod-security.kubernetes.io/enforce: privileged
