# Made from deploy/helm/levee by `cargo xtask manifests`. Do not edit it.
---
# Source: levee/templates/cleanup.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  namespace: kube-system
  name: levee-cleanup
  labels:
    app.kubernetes.io/name: levee
    app.kubernetes.io/instance: levee
    app.kubernetes.io/version: "0.1.0"
  annotations:
    helm.sh/hook: post-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
---
# Source: levee/templates/cleanup.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: levee-cleanup
  labels:
    app.kubernetes.io/name: levee
    app.kubernetes.io/instance: levee
    app.kubernetes.io/version: "0.1.0"
  annotations:
    helm.sh/hook: post-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, patch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
---
# Source: levee/templates/cleanup.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: levee-cleanup
  labels:
    app.kubernetes.io/name: levee
    app.kubernetes.io/instance: levee
    app.kubernetes.io/version: "0.1.0"
  annotations:
    helm.sh/hook: post-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: levee-cleanup}
subjects:
  - {kind: ServiceAccount, name: levee-cleanup, namespace: kube-system}
---
# Source: levee/templates/cleanup.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  namespace: kube-system
  name: levee-cleanup
  labels:
    app.kubernetes.io/name: levee
    app.kubernetes.io/instance: levee
    app.kubernetes.io/version: "0.1.0"
  annotations:
    helm.sh/hook: post-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
rules:
  - {apiGroups: [""], resources: [pods], verbs: [create, get, delete]}
---
# Source: levee/templates/cleanup.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  namespace: kube-system
  name: levee-cleanup
  labels:
    app.kubernetes.io/name: levee
    app.kubernetes.io/instance: levee
    app.kubernetes.io/version: "0.1.0"
  annotations:
    helm.sh/hook: post-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: levee-cleanup}
subjects:
  - {kind: ServiceAccount, name: levee-cleanup, namespace: kube-system}
---
# Source: levee/templates/cleanup.yaml
apiVersion: batch/v1
kind: Job
metadata:
  namespace: kube-system
  name: levee-cleanup
  labels:
    app.kubernetes.io/name: levee
    app.kubernetes.io/instance: levee
    app.kubernetes.io/version: "0.1.0"
  annotations:
    helm.sh/hook: post-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-weight: "1"
spec:
  backoffLimit: 3
  template:
    spec:
      restartPolicy: Never
      serviceAccountName: levee-cleanup
      priorityClassName: "system-node-critical"
      hostNetwork: false
      nodeSelector: {"kubernetes.io/os":"linux"}
      tolerations:
        - {key: levee.sh/oom, operator: Exists}
        - {key: levee.sh/high-load, operator: Exists}
        - {key: levee.sh/high-disk, operator: Exists}
        - {key: levee.sh/low-resource, operator: Exists}
        - {key: levee.sh/need-to-stop, operator: Exists}
        - {"key":"node-role.kubernetes.io/control-plane","operator":"Exists"}
      imagePullSecrets: []
      containers:
        - name: cleanup
          image: "localhost/levee:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - uninstall
            - --kubernetes
            - --node-pod
            - "{\"metadata\":{\"generateName\":\"levee-cleanup-node-\",\"labels\":{\"app.kubernetes.io/instance\":\"levee\",\"app.kubernetes.io/name\":\"levee\",\"app.kubernetes.io/version\":\"0.1.0\"}},\"spec\":{\"automountServiceAccountToken\":false,\"containers\":[{\"args\":[\"uninstall\"],\"image\":\"localhost/levee:0.1.0\",\"imagePullPolicy\":\"IfNotPresent\",\"name\":\"cleanup\",\"securityContext\":{\"privileged\":true},\"volumeMounts\":[{\"mountPath\":\"/sys/fs/cgroup\",\"name\":\"cgroups\"},{\"mountPath\":\"/run\",\"name\":\"run\"},{\"mountPath\":\"/var/lib\",\"name\":\"lib\"}]}],\"hostNetwork\":false,\"hostPID\":true,\"imagePullSecrets\":[],\"priorityClassName\":\"system-node-critical\",\"restartPolicy\":\"Never\",\"serviceAccountName\":\"levee-cleanup\",\"tolerations\":[{\"operator\":\"Exists\"}],\"volumes\":[{\"hostPath\":{\"path\":\"/sys/fs/cgroup\"},\"name\":\"cgroups\"},{\"hostPath\":{\"path\":\"/run\"},\"name\":\"run\"},{\"hostPath\":{\"path\":\"/var/lib\"},\"name\":\"lib\"}]}}"
          env: []
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
