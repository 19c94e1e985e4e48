# Each gives a pod a macvlan on ibcm0, with that interface's MTU. They need Multus and the standard CNI plug-ins.
#
# The pod names its address:
#   k8s.v1.cni.cncf.io/networks: '[{"namespace": "ipoibd", "name": "static", "ips": ["198.51.100.1/24"]}]'
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: static
spec:
  config: |
    {
      "cniVersion": "0.3.1",
      "name": "ipoibd-static",
      "type": "macvlan",
      "master": "ibcm0",
      "mode": "bridge",
      "capabilities": {"ips": true},
      "ipam": {"type": "static"}
    }
---
# A DHCP server on the link gives the address. Each node has to run the plug-ins' `dhcp daemon`.
#   k8s.v1.cni.cncf.io/networks: ipoibd/dhcp
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: dhcp
spec:
  config: |
    {
      "cniVersion": "0.3.1",
      "name": "ipoibd-dhcp",
      "type": "macvlan",
      "master": "ibcm0",
      "mode": "bridge",
      "ipam": {"type": "dhcp"}
    }
