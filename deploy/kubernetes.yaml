# One daemon on each node. Set `image` to where you have pushed deploy/Containerfile, and then:
#
#   kubectl apply -f deploy/kubernetes.yaml
#   fabricctl keygen key && kubectl -n nodefabric create secret generic fabricd-key --from-file=key
#
# A pod uses the fabric by mounting the host's /run/fabricd at the same path.
apiVersion: v1
kind: Namespace
metadata:
  name: nodefabric
  labels:
    pod-security.kubernetes.io/enforce: privileged # for the host's network and one host path
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: fabricd
  namespace: nodefabric
data:
  fabricd.toml: |
    key_file = "/etc/fabricd/key"
    metrics = "0.0.0.0:9470"
    memory_per_user = "4GiB"
    # Each daemon finds its node's NICs and RDMA ports. A [[rail]] here would turn that off, for every kind.
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: fabricd
  namespace: nodefabric
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: fabricd
  # A new pod is a new daemon, which ends the node's jobs. Delete the old one when the node is empty.
  updateStrategy:
    type: OnDelete
  template:
    metadata:
      labels:
        app.kubernetes.io/name: fabricd
    spec:
      hostNetwork: true
      dnsPolicy: Default # peers are found by the nodes' own names
      priorityClassName: nodefabric
      tolerations:
        - operator: Exists # the nodes that run jobs are often tainted, and an eviction would end those jobs
      automountServiceAccountToken: false
      containers:
        - name: fabricd
          image: nodefabric:0.2.0
          ports:
            - {name: fabric, containerPort: 7470}
            - {name: metrics, containerPort: 9470}
          # No CPU limit: a throttled daemon stalls every job on the node. For RDMA, add your device
          # plugin's resource under `limits`, such as `rdma/hca_shared_devices_a: 1`.
          resources:
            requests: {cpu: "1", memory: 512Mi}
          securityContext:
            runAsUser: 0 # the kubelet makes the host path root's, and gives capabilities only to root
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [IPC_LOCK] # RDMA locks memory, and a pod has no say in its memlock
            seccompProfile:
              type: RuntimeDefault
          # Status 1 is a link or a peer that is down, which a new pod would not mend.
          livenessProbe:
            exec:
              command: [sh, -c, "fabricctl status >/dev/null; test $? -le 1"]
            periodSeconds: 30
            timeoutSeconds: 20
          readinessProbe:
            httpGet: {path: /metrics, port: metrics}
          volumeMounts:
            - {name: config, mountPath: /etc/fabricd, readOnly: true}
            - {name: socket, mountPath: /run/fabricd}
      volumes:
        - name: config
          projected:
            defaultMode: 256 # 0400
            sources:
              - configMap: {name: fabricd}
              - secret: {name: fabricd-key}
        - name: socket
          hostPath: {path: /run/fabricd, type: DirectoryOrCreate}
---
# Outside kube-system, a quota may refuse the system's own classes.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: nodefabric
value: 1000000000 # the most that a class other than the system's may have
description: Every job on a node ends with its fabricd.
