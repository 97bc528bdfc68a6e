#!/usr/bin/busybox sh
# Makes the guest a Kubernetes node with this cgroup driver, and then serves a shell to the scenarios.
set -eu
driver=$1
busybox grep -q levee.guest /proc/cmdline
busybox mkdir -p /opt/busybox /etc/cni/net.d /etc/containerd /etc/kubernetes/manifests /var/log
busybox --install -s /opt/busybox
export PATH=/usr/sbin:/usr/bin:/opt/busybox

# It would rename the network card.
systemctl stop "systemd-udevd*"
for module in net/core/failover drivers/net/net_failover drivers/net/virtio_net drivers/net/veth \
    net/llc/llc net/802/stp net/bridge/bridge fs/overlayfs/overlay; do
    insmod "/usr/lib/modules/$(uname -r)/kernel/$module.ko.xz"
done
hostname node
printf '127.0.0.1 localhost\n' >/etc/hosts
: >/etc/resolv.conf

# Pods share the node's network segment, so that they need no NAT.
ip link add cni0 type bridge
ip link set cni0 address 52:54:00:00:00:20
ip link set eth0 master cni0
ip link set eth0 up
ip link set cni0 up
ip address add 10.0.2.20/24 dev cni0
ip route add default via 10.0.2.1
cat >/etc/cni/net.d/10-pods.conflist <<END
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "bridge", "bridge": "cni0", "ipam": {
  "type": "host-local", "routes": [{"dst": "0.0.0.0/0"}], "subnet": "10.0.2.0/24", "rangeStart": "10.0.2.50", "rangeEnd": "10.0.2.250"}}]}
END

cat >/etc/containerd/config.toml <<END
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/load:test"
disable_apparmor = true
cni.bin_dir = "/usr/lib/cni"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options.SystemdCgroup = $([ "$driver" = systemd ] && echo true || echo false)
END

cat >/etc/kubernetes/kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
cgroupDriver: $driver
staticPodPath: /etc/kubernetes/manifests
makeIPTablesUtilChains: false
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
END
[ "$driver" = systemd ] || cat >>/etc/kubernetes/kubelet.yaml <<END
evictionHard: {memory.available: 600Mi}
cpuManagerPolicy: static
kubeReserved: {cpu: 100m}
END

service() {
    name=$1
    shift
    systemd-run --quiet --unit="node-$name" --property=DefaultDependencies=no --property=Delegate=yes \
        --property=KillMode=process --property=Restart=always --property=OOMScoreAdjust=-999 \
        --property=TasksMax=infinity --property="StandardOutput=append:/var/log/$name.log" "$@"
}
service containerd containerd
service kubelet /opt/levee/kubelet --config=/etc/kubernetes/kubelet.yaml \
    --kubeconfig=/opt/levee/node.conf --node-ip=10.0.2.20
for image in load levee; do
    ctr --connect-timeout=120s --namespace=k8s.io images import "/opt/levee/$image.tar"
done

echo ready
exec nc -ll -p 7001 -e sh
