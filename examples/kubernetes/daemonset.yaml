# One daemon on each GPU node, for every job there. First:
#   meshdog keygen key && kubectl create secret generic meshdog --from-file=key
# A job's pod mounts the host's /run/meshdog at the same path, and its script calls watchdog.beat().
apiVersion: v1
kind: Service
metadata:
  name: meshdog
spec:
  clusterIP: None  # Its name resolves to every daemon. MASTER_ADDR would lead to a pod, which has none.
  selector: {app: meshdog}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: meshdog
spec:
  selector: {matchLabels: {app: meshdog}}
  template:
    metadata:
      labels: {app: meshdog}
    spec:
      hostPID: true  # To see and signal the ranks of other pods, and to match NVML's pids.
      hostNetwork: true  # So that the node's own kernel answers for a daemon that is down.
      dnsPolicy: ClusterFirstWithHostNet
      nodeSelector: {nvidia.com/gpu.present: "true"}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists}
      volumes:
        - {name: socket, hostPath: {path: /run/meshdog, type: DirectoryOrCreate}}
        - {name: state, hostPath: {path: /var/lib/meshdog, type: DirectoryOrCreate}}
        - {name: key, secret: {secretName: meshdog, defaultMode: 0400}}
      containers:
        - name: meshdog
          image: meshdog
          args: [daemon, --key-file=/etc/meshdog/key, --peer=meshdog, "--http=0.0.0.0:9847"]
          env:
            - {name: MESHDOG_NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
          # For /dev/kmsg. Without Xids' text, the capabilities KILL, SYS_PTRACE and DAC_OVERRIDE are enough.
          securityContext: {privileged: true}
          livenessProbe: {httpGet: {path: /healthz, port: 9847}}
          volumeMounts:
            - {name: socket, mountPath: /run/meshdog}
            - {name: state, mountPath: /var/lib/meshdog}
            - {name: key, mountPath: /etc/meshdog, readOnly: true}
