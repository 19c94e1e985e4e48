apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: ipoibd
  namespace: ipoibd
spec:
  template:
    spec:
      containers:
        - name: ipoibd
          env:
            - name: DEVICE
              value: mlx5_0:1
          resources:
            requests: {memory: 512Mi}
            # A mount of /dev/infiniband would not let the container open the card. An RDMA device plug-in does.
            limits: {rdma/hca_shared_devices_a: 1}
          securityContext:
            capabilities:
              add:
                - NET_ADMIN
                - BPF
                - IPC_LOCK # to register buffers, as a pod cannot raise its limit on locked memory
          volumeMounts:
            - {name: neighbors, mountPath: /run/ipoibd}
      volumes:
        # The next pod has a new link address, and tells the neighbours that are recorded here.
        - name: neighbors
          hostPath: {path: /run/ipoibd, type: DirectoryOrCreate}
