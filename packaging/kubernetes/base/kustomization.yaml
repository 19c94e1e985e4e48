# The embedded engine on every node, and the networks that pods can ask for.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: ipoibd
resources: [namespace.yaml, daemonset.yaml, networks.yaml]
