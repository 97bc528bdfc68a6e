apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "levee.name" . }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "levee.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "levee.selector" . | nindent 6 }}
  updateStrategy:
    {{- toYaml .Values.updateStrategy | nindent 4 }}
  template:
    metadata:
      labels:
        {{- include "levee.selector" . | nindent 8 }}
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: {{ .Values.metrics.port | quote }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: {{ include "levee.name" . }}
      priorityClassName: {{ .Values.priorityClassName | quote }}
      # The probes name processes by the host's ids, and the agent must resume those.
      hostPID: true
      hostNetwork: {{ .Values.hostNetwork }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      affinity: {{ toJson .Values.affinity }}
      tolerations: {{ toJson .Values.tolerations }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      containers:
        - name: levee
          {{- include "levee.image" . | nindent 10 }}
          args:
            - run
            - --kubernetes
            - --config=/etc/levee/levee.toml
            - --watch-config
            - --listen={{ .Values.metrics.address }}:{{ .Values.metrics.port }}
            {{- if .Values.dryRun }}
            - --dry-run
            {{- end }}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          # It loads eBPF probes, signals other pods' processes and writes their cgroups.
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          ports:
            - {name: metrics, containerPort: {{ .Values.metrics.port }}}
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
        - {name: config, configMap: {name: {{ include "levee.name" . }}}}
        - {name: cgroups, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        # It keeps a second agent off the host.
        - {name: lock, hostPath: {path: /run/levee.lock, type: FileOrCreate}}
        # The undo journals, and the checkpoints and audit log. They outlast the pod.
        - {name: runtime, hostPath: {path: /run/levee, type: DirectoryOrCreate}}
        - {name: state, hostPath: {path: /var/lib/levee, type: DirectoryOrCreate}}
