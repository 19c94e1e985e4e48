# The base, on an RDMA card. Set DEVICE and the resource's name in daemonset.yaml.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
patches:
  - path: daemonset.yaml
