apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: ipoibd
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: ipoibd
  # Two daemons cannot share a node, so the old one stops first. Pods see a pause.
  updateStrategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: ipoibd
      annotations:
        # Lets the container open the TAP driver under CRI-O. containerd's runc allows that unasked.
        io.kubernetes.cri-o.Devices: /dev/net/tun
    spec:
      hostNetwork: true
      automountServiceAccountToken: false
      # Other pods' traffic depends on it, wherever they are allowed to run.
      priorityClassName: system-node-critical
      tolerations:
        - operator: Exists
      nodeSelector:
        kubernetes.io/os: linux
      containers:
        - name: ipoibd
          image: localhost/ipoibd:latest
          imagePullPolicy: IfNotPresent
          args:
            - run
            - ibcm0
            - --device=$(DEVICE)
            - --link-up
            # The pods' macvlans would vanish with the interface.
            - --keep
            - --metrics=[$(NODE_IP)]:9791
          env:
            - name: NODE_IP
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
            # The Ethernet interface that has the node's address. For another, give its name as the value.
            - name: DEVICE
              value: $(NODE_IP)
          ports:
            - {name: metrics, containerPort: 9791}
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
          # A limit on CPU would stall every pod's traffic. --srq-memory bounds the buffers.
          resources:
            requests: {cpu: 100m, memory: 128Mi}
          securityContext:
            # Kubernetes gives added capabilities to root alone.
            runAsUser: 0
            capabilities:
              drop: [ALL]
              add:
                - NET_ADMIN # to make the interface
                - BPF # to run more than one worker
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: tun, mountPath: /dev/net/tun}
      volumes:
        - name: tun
          hostPath: {path: /dev/net/tun, type: CharDevice}
