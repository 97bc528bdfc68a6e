{{- if .Values.admissionPolicy.enabled }}
# An Eviction does not name its pod's node, so this cannot confine evictions.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ include "levee.name" . }}
  labels:
    {{- include "levee.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [UPDATE, DELETE]
        resources: [nodes, nodes/status, pods, pods/status]
  matchConditions:
    - name: is-an-agent
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:{{ include "levee.name" . }}'
  variables:
    - name: home
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
    - name: target
      expression: "request.resource.resource == 'nodes' ? request.name : oldObject.spec.?nodeName.orValue('')"
  validations:
    - expression: variables.home != '' && variables.home == variables.target
      message: a Levee agent may change only its own node and the pods on it
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ include "levee.name" . }}
  labels:
    {{- include "levee.labels" . | nindent 4 }}
spec:
  policyName: {{ include "levee.name" . }}
  validationActions: [Deny]
{{- end }}
