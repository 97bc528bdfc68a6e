image:
  # No image is published. Build one, push it to your registry, and name it here.
  repository: localhost/levee
  # By default the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Decide and report, but signal nothing, throttle nothing and write nothing to the API server.
dryRun: false

# levee.toml, as YAML. Agents read a change without restarting.
config:
  kubernetes:
    taint_effect: PreferNoSchedule
    # Any of koordinator, volcano, katalyst and caelus.
    markers: []
    # Unless it is empty, pods can be offline only in these.
    namespaces: []
    # Beside the label levee.sh/class=offline. For example: [{priority_classes: [batch]}]
    offline: []
    capacity:
      advertise: false
  capacity:
    cpu: {reservation: 10%}
    memory: {reservation: 10%}
  # By default the kubelet removes unused images when its disk is 85% full, and evicts any pod,
  # online ones too, if that does not help. Where it evicts only at 90%, as on EKS, use 86% and 88%.
  scratch:
    # The host's directory, reached without a mount that would pin the pods' volumes.
    dirs: [/proc/1/root/var/lib/kubelet/pods]
    above: 80%
  taints:
    # Removing images brings the disk down to 80%, which must be enough to clear the taint.
    high_disk: {above: 85%, clear_below: 83%}

metrics:
  # "[::]" where pods have only IPv6.
  address: 0.0.0.0
  port: 9631
  podMonitor:
    # It needs the Prometheus Operator.
    enabled: false
    interval: 30s
    labels: {}

admissionPolicy:
  # Confines each agent's writes to its own node and that node's pods. It needs Kubernetes 1.30.
  enabled: false

cleanup:
  # At `helm uninstall`, take Levee's marks off the nodes and its files off their disks.
  enabled: true
  keepAuditLog: false
  # Of the job, beside those for Levee's own taints.
  tolerations:
    - {key: node-role.kubernetes.io/control-plane, operator: Exists}

priorityClassName: system-node-critical
# No limits: the agent must not be throttled or killed during the shortage that it answers.
resources:
  requests:
    cpu: 50m
    memory: 64Mi
nodeSelector:
  kubernetes.io/os: linux
affinity: {}
tolerations:
  - operator: Exists
updateStrategy:
  type: RollingUpdate
  rollingUpdate:
    maxUnavailable: 10%
hostNetwork: false
podAnnotations: {}
podLabels: {}
extraEnv: []
