#!/usr/bin/busybox sh
# `node.sh prepare` makes the guest a host for a NodeManager. `node.sh kdc` starts a KDC, and
# `node.sh run EXECUTOR CGROUPS` becomes the NodeManager.
set -eu
busybox grep -q levee.guest /proc/cmdline
case $1 in
prepare)
    busybox --install -s /usr/bin
    hostname localhost
    echo '127.0.0.1 localhost' >/etc/hosts
    ip link set eth0 up
    ip address add 10.0.2.20/24 dev eth0
    ip route add default via 10.0.2.1
    mkdir -p /mnt/yarn /var/log/containers /run/containers
    mount -t tmpfs -o size=64m,mode=755 tmpfs /mnt/yarn
    echo 'yarn:x:200:200::/tmp:/bin/sh' >>/etc/passwd
    echo 'hadoop:x:200:' >>/etc/group
    chown yarn /mnt/yarn /var/log/containers /run/containers
    chmod 1777 /tmp
    # Hadoop's container-executor is setuid too.
    install -g hadoop -m 4750 /usr/bin/setpriv /opt/levee/become-root
    cd /sys/fs/cgroup
    if [ -e cgroup.controllers ]; then mkdir nodemanager; else mkdir memory/nodemanager; fi ;;
kdc)
    cat >/etc/krb5.conf <<END
[libdefaults]
default_realm = LEVEE.TEST
dns_canonicalize_hostname = false
qualify_shortname = ""
[realms]
LEVEE.TEST = {
    kdc = 127.0.0.1
}
END
    mkdir -p /var/lib/krb5kdc /etc/krb5kdc
    kdb5_util create -s -P only-for-tests
    kadmin.local addprinc -e aes256-cts -pw only-for-tests HTTP/192.0.2.1
    kadmin.local addprinc -randkey levee
    kadmin.local ktadd -k /etc/levee.keytab levee
    krb5kdc </dev/null >/dev/null 2>&1 ;;
run)
    echo 0 >/proc/self/oom_score_adj
    for home in /sys/fs/cgroup/nodemanager /sys/fs/cgroup/memory/nodemanager; do
        [ ! -d $home ] || echo $$ >$home/cgroup.procs
    done
    # As docs/yarn.md asks, unless this is to be a NodeManager that nobody has set up.
    [ "$3" = false ] || /opt/levee/prepare-nodemanager
    export JAVA_HOME=/opt/java
    cd /tmp
    exec setpriv --reuid=yarn --regid=hadoop --clear-groups /opt/java/bin/java @/opt/levee/java.options -Dexecutor="$2" -Dcgroups="$3" \
        -classpath '/opt/hadoop/lib/*' org.apache.hadoop.yarn.server.nodemanager.NodeManager ;;
esac
