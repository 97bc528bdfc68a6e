# Made from deploy/helm/levee by `cargo xtask manifests`. Do not edit it.
---
# Source: levee/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: levee
  namespace: kube-system
  labels:
    app.kubernetes.io/name: levee
    app.kubernetes.io/instance: levee
    app.kubernetes.io/version: "0.1.0"
---
# Source: levee/templates/config.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: levee
  namespace: kube-system
  labels:
    app.kubernetes.io/name: levee
    app.kubernetes.io/instance: levee
    app.kubernetes.io/version: "0.1.0"
data:
  levee.toml: |
    [capacity]
      [capacity.cpu]
        reservation = "10%"
      [capacity.memory]
        reservation = "10%"
    [kubernetes]
      markers = []
      namespaces = []
      offline = []
      taint_effect = "PreferNoSchedule"
      [kubernetes.capacity]
        advertise = false
    [scratch]
      above = "80%"
      dirs = ["/proc/1/root/var/lib/kubelet/pods"]
    [taints]
      [taints.high_disk]
        above = "85%"
        clear_below = "83%"
---
# Source: levee/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: levee
  labels:
    app.kubernetes.io/name: levee
    app.kubernetes.io/instance: levee
    app.kubernetes.io/version: "0.1.0"
rules:
  # Its own node, and the pods on it.
  - {apiGroups: [""], resources: [nodes, pods], verbs: [list, watch]}
  # Taints and labels; conditions and capacity.
  - {apiGroups: [""], resources: [nodes, nodes/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  # When a disruption budget refuses in a memory emergency: mark the pod as disrupted, and delete it.
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods], verbs: [delete]}
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create]}
---
# Source: levee/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: levee
  labels:
    app.kubernetes.io/name: levee
    app.kubernetes.io/instance: levee
    app.kubernetes.io/version: "0.1.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: levee
subjects:
  - kind: ServiceAccount
    name: levee
    namespace: kube-system
---
# Source: levee/templates/daemonset.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: levee
  namespace: kube-system
  labels:
    app.kubernetes.io/name: levee
    app.kubernetes.io/instance: levee
    app.kubernetes.io/version: "0.1.0"
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: levee
      app.kubernetes.io/instance: levee
      app.kubernetes.io/component: agent
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 10%
    type: RollingUpdate
  template:
    metadata:
      labels:
        app.kubernetes.io/name: levee
        app.kubernetes.io/instance: levee
        app.kubernetes.io/component: agent
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9631"
    spec:
      serviceAccountName: levee
      priorityClassName: "system-node-critical"
      # The probes name processes by the host's ids, and the agent must resume those.
      hostPID: true
      hostNetwork: false
      nodeSelector: {"kubernetes.io/os":"linux"}
      affinity: {}
      tolerations: [{"operator":"Exists"}]
      imagePullSecrets: []
      containers:
        - name: levee
          image: "localhost/levee:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - run
            - --kubernetes
            - --config=/etc/levee/levee.toml
            - --watch-config
            - --listen=0.0.0.0:9631
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          # It loads eBPF probes, signals other pods' processes and writes their cgroups.
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          resources:
            requests:
              cpu: 50m
              memory: 64Mi
          ports:
            - {name: metrics, containerPort: 9631}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 90
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          # Patient, since a restart during a shortage would take the guard away.
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          volumeMounts:
            - {name: config, mountPath: /etc/levee, readOnly: true}
            - {name: cgroups, mountPath: /sys/fs/cgroup}
            - {name: lock, mountPath: /run/levee.lock}
            - {name: runtime, mountPath: /run/levee}
            - {name: state, mountPath: /var/lib/levee}
      volumes:
        - {name: config, configMap: {name: levee}}
        - {name: cgroups, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        # It keeps a second agent off the host.
        - {name: lock, hostPath: {path: /run/levee.lock, type: FileOrCreate}}
        # The undo journals, and the checkpoints and audit log. They outlast the pod.
        - {name: runtime, hostPath: {path: /run/levee, type: DirectoryOrCreate}}
        - {name: state, hostPath: {path: /var/lib/levee, type: DirectoryOrCreate}}
