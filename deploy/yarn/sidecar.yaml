# A NodeManager in a pod, with Levee beside it. The pod is the node: see docs/yarn.md.
# Replace both images and the addresses. The NodeManager's image must hold Hadoop 3.5 or later, a
# yarn-site.xml as that page describes, and levee-yarn.jar.
apiVersion: v1
kind: ConfigMap
metadata:
  name: nodemanager-levee
data:
  levee.toml: |
    # The pod's cgroup, which is the parent of this container's. CRI-O with crun puts each container
    # one level deeper: use "../.." here, and "*/container/hadoop-yarn" below.
    scope = ".."

    [yarn]
    resource_managers = ["http://resourcemanager:8088"]
    cgroup = "*/hadoop-yarn"
---
apiVersion: v1
kind: Pod
metadata:
  name: nodemanager
spec:
  # The probes name processes by the host's ids, and the agent must resume those.
  hostPID: true
  # The size of the node.
  resources:
    limits: {cpu: "8", memory: 32Gi}
  containers:
    - name: nodemanager
      image: registry.example.com/hadoop:3.5.0
      securityContext: {privileged: true}
      command: [sh, -ec]
      args:
        # It steps into a cgroup below its container's, so that the containers' can lie beside it.
        - |
          home=$(sed -n 's/^0:://p' /proc/self/cgroup)
          cd "/sys/fs/cgroup$home"
          mkdir nodemanager hadoop-yarn
          echo 0 >nodemanager/cgroup.procs
          echo '+cpu +io +memory +pids' >cgroup.subtree_control
          chown -R yarn hadoop-yarn
          # In yarn-site.xml, set ...linux-container-executor.cgroups.hierarchy to ${env.HIERARCHY}.
          export HIERARCHY="$home/hadoop-yarn"
          exec setpriv --reuid=yarn --regid=hadoop --init-groups yarn nodemanager
      volumeMounts:
        - {name: cgroups, mountPath: /sys/fs/cgroup}
        - {name: plugin, mountPath: /run/hadoop-yarn}
        - {name: local, mountPath: /var/lib/hadoop-yarn/cache}
    - name: levee
      image: registry.example.com/levee:0.1.0
      args: [run, --config=/etc/levee/levee.toml, --watch-config]
      securityContext: {privileged: true, readOnlyRootFilesystem: true}
      volumeMounts:
        - {name: config, mountPath: /etc/levee, readOnly: true}
        - {name: cgroups, mountPath: /sys/fs/cgroup}
        - {name: plugin, mountPath: /run/hadoop-yarn}
        # At the same path as for the NodeManager.
        - {name: local, mountPath: /var/lib/hadoop-yarn/cache, readOnly: true}
        # The host gives the allowance through control.sock in this directory.
        - {name: runtime, mountPath: /run/levee}
        - {name: state, mountPath: /var/lib/levee}
  volumes:
    - {name: config, configMap: {name: nodemanager-levee}}
    - {name: cgroups, hostPath: {path: /sys/fs/cgroup, type: Directory}}
    - {name: runtime, hostPath: {path: /run/levee-nodemanager, type: DirectoryOrCreate}}
    - {name: plugin, emptyDir: {}}
    - {name: local, emptyDir: {}}
    - {name: state, emptyDir: {}}
