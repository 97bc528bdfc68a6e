apiVersion: v2
name: levee
description: Guards online pods against the batch pods that share their node
version: 0.1.0
appVersion: 0.1.0
