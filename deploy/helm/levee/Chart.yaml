apiVersion: v2
name: levee
description: Guards online pods against the batch pods that share their node
version: 0.1.0
# The first release in which an evicted pod gets the condition DisruptionTarget by default.
kubeVersion: ">=1.26.0-0"
appVersion: 0.1.0
