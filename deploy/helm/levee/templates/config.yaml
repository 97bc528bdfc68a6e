apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "levee.name" . }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "levee.labels" . | nindent 4 }}
data:
  levee.toml: |
    {{- /* Helm reads every number of a values file as a float. */}}
    {{- $text := toToml (.Values.config | default dict) | replace "\n\n" "\n" | trim }}
    {{- regexReplaceAll `(?m)( = -?\d+)\.0$` $text "${1}" | nindent 4 }}
