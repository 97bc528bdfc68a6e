//! The guest's files: an unpacked Debian, our programs, and the disks made from them.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::build::Programs;
use crate::debian::{self, Arch};
use crate::shell::{Run, command};

const PACKAGES: &str = "base-files,busybox,kmod,libelf1t64,libgcc-s1,util-linux";
const ON_AMD64: &str = "linux-image-cloud-amd64,dbus,systemd";
const PROGRAMS: &str = "opt/levee";

/// No package's scripts are run, so these stand in for what they would have made.
const FILES: &[(&str, &str)] = &[
    (
        "etc/passwd",
        "root:x:0:0::/root:/bin/sh\nmessagebus:x:100:100::/:/bin/false\n\
         systemd-oom:x:101:101::/:/bin/false\nnobody:x:65534:65534::/:/bin/false\n",
    ),
    ("etc/group", "root:x:0:\nmessagebus:x:100:\nsystemd-oom:x:101:\nnogroup:x:65534:\n"),
    ("etc/hosts", "127.0.0.1 localhost (none)\n"),
    ("etc/pam.d/common-auth", "auth required pam_permit.so\n"),
    ("etc/pam.d/common-account", "account required pam_permit.so\n"),
    ("etc/pam.d/common-password", "password required pam_permit.so\n"),
    ("etc/pam.d/common-session", "session required pam_permit.so\n"),
    ("etc/pam.d/common-session-noninteractive", "session required pam_permit.so\n"),
    ("etc/machine-id", "0123456789abcdef0123456789abcdef\n"),
    (
        "etc/systemd/system/jobs.service",
        "[Unit]\nDefaultDependencies=no\nWants=dbus.socket\nAfter=dbus.socket\n\
         [Service]\nExecStart=/opt/levee/guest-init\n",
    ),
    // Together they keep the units that a real boot needs out of this one.
    ("etc/systemd/system/sysinit.target", "[Unit]\nDefaultDependencies=no\n"),
    ("etc/systemd/system/basic.target", "[Unit]\nDefaultDependencies=no\n"),
];

/// What a guest is for.
#[derive(Clone, Copy)]
pub struct System {
    name: &'static str,
    pub(super) arch: Arch,
    packages: &'static str,
    disk_size: u64,
}

impl System {
    pub const HOST: Self = Self {
        name: "root",
        arch: Arch::Amd64,
        packages: "dmsetup,e2fsprogs,fdisk,fio,iperf3,iproute2,redis-server,stress-ng",
        disk_size: 1 << 30,
    };
    pub const FIELD: Self = Self {
        name: "field",
        packages: "bash,coreutils,cryptsetup-bin,dash,dmsetup,e2fsprogs,fdisk,gcc,gzip,libc6-dev,lvm2,make,\
                   mdadm,mount,numactl,nvme-cli,python3-minimal,redis-server,stress-ng,sudo,tar",
        disk_size: 2 << 30,
        ..Self::HOST
    };
    pub const KUBERNETES: Self = Self {
        name: "node",
        packages: "containerd,containernetworking-plugins,libstdc++6,mount,oomd,runc",
        disk_size: 4 << 30,
        ..Self::HOST
    };
    pub const HADOOP: Self = Self {
        name: "hadoop",
        packages: "bash,coreutils,dash,findutils,krb5-admin-server,krb5-kdc,libstdc++6,openssl",
        disk_size: 2 << 30,
        ..Self::HOST
    };
    pub const PEERS: Self =
        Self { name: "peers", packages: "earlyoom,oomd,systemd-oomd", ..Self::HOST };
    pub const BUSY: Self = Self {
        name: "busy",
        packages: "coreutils,earlyoom,python3-minimal,redis-server,xz-utils",
        ..Self::HOST
    };
    pub const OPERATED: Self = Self {
        name: "operated",
        packages: "bash,coreutils,dash,diffutils,dpkg,gzip,init-system-helpers,libc-bin,mount,ncurses-base,\
                   perl-base,procps,prometheus,promtool,rpm,stress-ng,tar,tmux",
        ..Self::HOST
    };
    pub const CONTAINERS: Self = Self {
        name: "containers",
        packages: "bash,buildbot,buildbot-worker,coreutils,crun,dash,dbus-user-session,docker-buildx,docker-cli,docker-compose,docker.io,\
                   grep,gzip,iproute2,mount,munge,podman,procps,rootlesskit,sed,slirp4netns,slurm-client,slurmctld,slurmd,tar,uidmap",
        disk_size: 3 << 30,
        ..Self::HOST
    };
    pub const ARM: Self =
        Self { name: "arm", arch: Arch::Arm64, packages: "iproute2,zlib1g", ..Self::HOST };
    pub const ARM_OPERATED: Self = Self {
        name: "arm-operated",
        packages: "bash,coreutils,dash,dbus,diffutils,dpkg,gzip,init-system-helpers,libc-bin,mount,perl-base,\
                   procps,stress-ng,systemd,tar,zlib1g",
        ..Self::ARM
    };
}

pub struct Image {
    pub system: System,
    dir: PathBuf,
    pub tree: PathBuf,
}

impl Image {
    pub fn unpack(dir: &Path, system: System) -> Result<Self> {
        let tree = dir.join(system.name);
        let mut packages = vec![PACKAGES, system.packages];
        packages.extend((system.arch == Arch::Amd64).then_some(ON_AMD64));
        debian::unpack(&tree, (system.arch, &packages.join(",")), "the guest's system")?;
        for path in [PROGRAMS, "scratch", "etc/pam.d", "etc/systemd/system"] {
            fs::create_dir_all(tree.join(path))?;
        }
        for (path, text) in FILES {
            fs::write(tree.join(path), text)?;
        }
        Ok(Self { system, dir: dir.to_owned(), tree })
    }

    pub fn add(&self, programs: &Programs) -> Result<()> {
        for (name, path) in programs {
            fs::copy(path, self.tree.join(PROGRAMS).join(name))?;
        }
        Ok(())
    }

    /// Makes a new root disk that carries `jobs`, an empty scratch disk, and a blank one.
    pub fn disks(&self, jobs: &str) -> Result<[PathBuf; 3]> {
        fs::write(self.tree.join(PROGRAMS).join("jobs"), jobs)?;
        let disks = ["root.img", "scratch.img", "slow.img"].map(|name| self.dir.join(name));
        fs::File::create(&disks[2])?.set_len(4 << 30)?;
        for (disk, tree, size) in
            [(&disks[0], Some(&self.tree), self.system.disk_size), (&disks[1], None, 8 << 30)]
        {
            fs::File::create(disk)?.set_len(size)?;
            let mut mke2fs = command("mke2fs");
            // The guest would otherwise zero the inode tables in the background.
            mke2fs.args(["-q", "-t", "ext4", "-N", "60000", "-E", "lazy_itable_init=0"]);
            mke2fs.args(tree.iter().flat_map(|tree| [Path::new("-d"), tree])).arg(disk).run()?;
        }
        Ok(disks)
    }
}
