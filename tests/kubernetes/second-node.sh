#!/usr/bin/busybox sh
# Starts a second kubelet and container runtime in the guest, as the node `second`, which has no agent.
set -eu
mkdir -p /var/lib/second/plugins /var/log/second
cat >/run/systemd/system/second.slice <<END
[Slice]
CPUWeight=100
AllowedCPUs=0-1
MemoryAccounting=yes
IOAccounting=yes
END
systemctl daemon-reload
systemctl start second.slice
echo '+cpuset +cpu +memory +hugetlb +pids' >/sys/fs/cgroup/cgroup.subtree_control

cp /etc/kubernetes/kubelet.yaml /etc/kubernetes/second.yaml
sed -i /staticPodPath/d /etc/kubernetes/second.yaml
cat >>/etc/kubernetes/second.yaml <<END
cgroupRoot: /second
port: 10251
healthzPort: 0
podLogsDir: /var/log/second
containerRuntimeEndpoint: unix:///run/second/containerd.sock
END

run='systemd-run --quiet --collect -pDefaultDependencies=no -pDelegate=yes -pKillMode=process -pRestart=always'
$run --unit=second-containerd containerd --root=/var/lib/second-containerd --state=/run/second \
    --address=/run/second/containerd.sock
ctr --address=/run/second/containerd.sock --connect-timeout=120s --namespace=k8s.io images import /opt/levee/load.tar
# The path of the device plug-ins' socket is fixed.
$run --unit=second-kubelet -pBindPaths=/var/lib/second/plugins:/var/lib/kubelet/device-plugins \
    -pStandardOutput=append:/var/log/second-kubelet.log /opt/levee/kubelet --config=/etc/kubernetes/second.yaml \
    --kubeconfig=/opt/levee/second.conf --root-dir=/var/lib/second/kubelet --cert-dir=/var/lib/second/pki \
    --hostname-override=second --node-ip=10.0.2.20
