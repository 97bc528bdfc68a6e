apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "levee.name" . }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "levee.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "levee.name" . }}
  labels:
    {{- include "levee.labels" . | nindent 4 }}
rules:
  # Its own node, and the pods on it.
  - {apiGroups: [""], resources: [nodes, pods], verbs: [list, watch]}
  {{- if not .Values.dryRun }}
  # Taints and labels; conditions and capacity.
  - {apiGroups: [""], resources: [nodes, nodes/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  # When a disruption budget refuses in a memory emergency: mark the pod as disrupted, and delete it.
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods], verbs: [delete]}
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "levee.name" . }}
  labels:
    {{- include "levee.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "levee.name" . }}
subjects:
  - kind: ServiceAccount
    name: {{ include "levee.name" . }}
    namespace: {{ .Release.Namespace }}
