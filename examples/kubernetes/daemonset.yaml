# Runs one daemon on each GPU node, which watches every job on that node. First create the key:
#   meshdog keygen key && kubectl create secret generic meshdog --from-file=key
# Each job's pod must mount the host's /run/meshdog at the same path, and its script must call watchdog.beat().
# To save before an eviction, give the job's pod the terminationGracePeriodSeconds and the preStop hook of sidecar.yaml,
# and name the job in that hook, because this daemon may watch several: `meshdog save --stop JOB`.
apiVersion: v1
kind: Service
metadata:
  name: meshdog
spec:
  # The daemons find each other through this name, which resolves to all of them. They cannot use a job's
  # MASTER_ADDR, because that is the address of a training pod, where no daemon listens.
  clusterIP: None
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
      hostNetwork: true  # The node's kernel then answers even if the daemon is down, so the node does not look lost.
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
          # Needed to read the text of GPU errors (Xids) from /dev/kmsg. If you can do without that text, the
          # capabilities KILL, SYS_PTRACE and DAC_OVERRIDE are enough.
          securityContext: {privileged: true}
          livenessProbe: {httpGet: {path: /healthz, port: 9847}}
          volumeMounts:
            - {name: socket, mountPath: /run/meshdog}
            - {name: state, mountPath: /var/lib/meshdog}
            - {name: key, mountPath: /etc/meshdog, readOnly: true}
