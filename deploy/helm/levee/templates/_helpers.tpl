{{- define "levee.name" -}}
{{- if contains "levee" .Release.Name }}{{ .Release.Name | trunc 50 | trimSuffix "-" }}
{{- else }}{{ printf "%s-levee" .Release.Name | trunc 50 | trimSuffix "-" }}{{ end }}
{{- end }}

{{- define "levee.selector" -}}
app.kubernetes.io/name: levee
app.kubernetes.io/instance: {{ .Release.Name }}
app.kubernetes.io/component: agent
{{- end }}

{{- define "levee.labels" -}}
app.kubernetes.io/name: levee
app.kubernetes.io/instance: {{ .Release.Name }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{- define "levee.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion | toString) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* The metadata of each object that exists only while the clean-up runs. */}}
{{- define "levee.cleanup" -}}
name: {{ include "levee.name" . }}-cleanup
labels:
  {{- include "levee.labels" . | nindent 2 }}
annotations:
  helm.sh/hook: post-delete
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}

{{/* The pod that undoes what a crashed agent has left, and removes its files. */}}
{{- define "levee.cleanupPod" -}}
metadata:
  generateName: {{ include "levee.name" . }}-cleanup-node-
  labels:
    {{- include "levee.labels" . | nindent 4 }}
spec:
  restartPolicy: Never
  hostPID: true
  hostNetwork: {{ .Values.hostNetwork }}
  serviceAccountName: {{ include "levee.name" . }}-cleanup
  automountServiceAccountToken: false
  priorityClassName: {{ .Values.priorityClassName | quote }}
  tolerations: [{operator: Exists}]
  {{- if .Values.dryRun }}
  nodeSelector: {{ toJson .Values.nodeSelector }}
  affinity: {{ toJson .Values.affinity }}
  {{- end }}
  imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
  containers:
    - name: cleanup
      {{- include "levee.image" . | nindent 6 }}
      args: [uninstall{{ if .Values.cleanup.keepAuditLog }}, --keep-audit-log{{ end }}]
      securityContext: {privileged: true}
      volumeMounts:
        - {name: cgroups, mountPath: /sys/fs/cgroup}
        - {name: run, mountPath: /run}
        - {name: lib, mountPath: /var/lib}
  volumes:
    - {name: cgroups, hostPath: {path: /sys/fs/cgroup}}
    - {name: run, hostPath: {path: /run}}
    - {name: lib, hostPath: {path: /var/lib}}
{{- end }}
