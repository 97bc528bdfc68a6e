//! The guest's files: an unpacked Debian, our programs, and the disks made from them.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::build::Programs;
use crate::debian;
use crate::shell::{Run, command};

const PACKAGES: &str =
    "linux-image-cloud-amd64,base-files,busybox,dbus,kmod,libelf1t64,libgcc-s1,systemd,util-linux";
const PROGRAMS: &str = "opt/levee";

/// No package's scripts are run, so these stand in for what they would have made.
const FILES: &[(&str, &str)] = &[
    (
        "etc/passwd",
        "root:x:0:0::/root:/bin/sh\nmessagebus:x:100:100::/:/bin/false\nnobody:x:65534:65534::/:/bin/false\n",
    ),
    ("etc/group", "root:x:0:\nmessagebus:x:100:\nnogroup:x:65534:\n"),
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
    packages: &'static str,
    disk_size: u64,
}

impl System {
    pub const HOST: Self = Self {
        name: "root",
        packages: "dmsetup,e2fsprogs,fdisk,fio,redis-server,stress-ng",
        disk_size: 1 << 30,
    };
    pub const KUBERNETES: Self = Self {
        name: "node",
        packages: "containerd,containernetworking-plugins,mount,runc",
        disk_size: 4 << 30,
    };
    pub const HADOOP: Self = Self {
        name: "hadoop",
        packages: "bash,coreutils,dash,findutils,krb5-admin-server,krb5-kdc,libstdc++6,openssl",
        disk_size: 2 << 30,
    };
}

pub struct Image {
    system: System,
    dir: PathBuf,
    pub tree: PathBuf,
}

impl Image {
    pub fn unpack(dir: &Path, system: System) -> Result<Self> {
        let tree = dir.join(system.name);
        debian::unpack(
            &tree,
            (debian::SUITE, &format!("{PACKAGES},{}", system.packages)),
            "the guest's system",
        )?;
        for path in [PROGRAMS, "scratch", "etc/systemd/system"] {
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

    /// Adds Debian 12's kernel, the last to have the memory controller of cgroup v1.
    pub fn add_older_kernel(&self) -> Result<()> {
        let older = self.dir.join("older-kernel");
        debian::unpack(&older, ("bookworm", "linux-image-cloud-amd64"), "an older kernel")?;
        for (from, to) in [("boot", ""), ("lib/modules", "usr/lib")] {
            command("cp").arg("-Ru").arg(older.join(from)).arg(self.tree.join(to)).run()?;
        }
        Ok(())
    }

    pub fn kernel(&self, series: &str) -> Result<PathBuf> {
        let (mut files, name) =
            (fs::read_dir(self.tree.join("boot"))?.flatten(), format!("vmlinuz-{series}."));
        let kernel = files.find(|file| file.file_name().to_string_lossy().starts_with(&name));
        Ok(kernel.with_context(|| format!("the guest has no {series} kernel"))?.path())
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
            mke2fs.args(["-q", "-t", "ext4", "-N", "30000", "-E", "lazy_itable_init=0"]);
            mke2fs.args(tree.iter().flat_map(|tree| [Path::new("-d"), tree])).arg(disk).run()?;
        }
        Ok(disks)
    }
}
