# A job of two pods, each with the daemon as a sidecar container (Kubernetes 1.29 or later).
# First create the key:
#   meshdog keygen key && kubectl create secret generic meshdog --from-file=key
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {job-name: train}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  # The trainer exits with torchrun's status, never with 75 or 76. For a podFailurePolicy on those, see restarts.yaml.
  backoffLimit: 0
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      # An eviction waits this long for the save below. Allow for a step and a save: the default is only 30 s.
      terminationGracePeriodSeconds: 600
      shareProcessNamespace: true  # Without this, the daemon cannot see or signal the ranks.
      securityContext: {runAsUser: 1000}  # Both containers, in every pod, must run as the same uid.
      volumes:
        - {name: meshdog, emptyDir: {}}
      initContainers:
        - name: meshdog
          image: meshdog
          restartPolicy: Always
          args: [daemon, --socket=/run/meshdog/daemon.sock, --state-dir=/run/meshdog/state, "--http=0.0.0.0:9847"]
          env:
            - {name: MESHDOG_KEY, valueFrom: {secretKeyRef: {name: meshdog, key: key}}}
          startupProbe: {httpGet: {path: /healthz, port: 9847}, periodSeconds: 1, failureThreshold: 30}
          volumeMounts:
            - {name: meshdog, mountPath: /run/meshdog}
      containers:
        - name: trainer
          image: your-trainer
          command: [torchrun, --nnodes=2, --nproc-per-node=gpu, --master-addr=train-0.train, train.py]
          env:
            - {name: MESHDOG_SOCKET, value: /run/meshdog/daemon.sock}
            - name: PET_NODE_RANK
              valueFrom: {fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
          # If train.py calls watchdog.should_save(), the whole job saves and stops before this pod gets its SIGTERM.
          lifecycle: {preStop: {exec: {command: [meshdog, save, --stop]}}}
          resources: {limits: {nvidia.com/gpu: 8}}
          volumeMounts:
            - {name: meshdog, mountPath: /run/meshdog}
