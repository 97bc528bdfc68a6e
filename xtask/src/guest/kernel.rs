//! The kernels that a guest can boot.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::debian::{Arch, Archive};
use crate::shell::{Run, command, step};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kernel<'a> {
    /// The one that came with the guest's system.
    Own,
    /// The newest of Debian's cloud kernels in this suite whose version begins so.
    Debian { suite: &'a str, series: &'a str },
    /// `boot/vmlinuz-RELEASE`, with any modules in `lib/modules/RELEASE` beside `boot`.
    File(&'a Path),
}

impl Kernel<'_> {
    pub const V5_10: Self = Self::Debian { suite: "bullseye", series: "5.10" };
    /// The last of Debian's to have the memory controller of cgroup v1.
    pub const V6_1: Self = Self::Debian { suite: "bookworm", series: "6.1" };
    pub const V6_18: Self = Self::Debian { suite: "trixie-backports", series: "6.18" };
    pub const V7: Self = Self::Debian { suite: "trixie-backports", series: "7" };

    /// Returns its file, and gives the guest's `tree` the modules for its devices.
    pub fn install(self, dir: &Path, arch: Arch, tree: &Path) -> Result<PathBuf> {
        let file = match self {
            Self::Own => return image_in(tree),
            Self::Debian { suite, series } => image_in(&fetch(dir, arch, suite, series)?)?,
            Self::File(file) => {
                file.canonicalize().with_context(|| format!("no kernel at {}", file.display()))?
            }
        };
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        let (release, copy) = (name.trim_start_matches("vmlinuz-"), tree.join("usr/lib/modules"));
        fs::create_dir_all(&copy)?;
        let places = ["../lib/modules", "../usr/lib/modules"].map(|it| file.with_file_name(it));
        if let Some(modules) = places.iter().find(|it| it.join(release).is_dir()) {
            let mut find = command("find");
            find.current_dir(modules).arg(release);
            find.args("( -name virtio*.ko* -o -name *failover.ko* -o -name veth.ko* )".split(' '));
            find.args(["-exec", "cp", "--parents", "-t"]).arg(copy).args(["{}", "+"]).run()?;
        }
        Ok(file)
    }
}

fn image_in(tree: &Path) -> Result<PathBuf> {
    let mut files = fs::read_dir(tree.join("boot"))?.flatten();
    let image = files.find(|file| file.file_name().to_string_lossy().starts_with("vmlinuz-"));
    Ok(image.with_context(|| format!("{} has no kernel", tree.display()))?.path())
}

fn fetch(dir: &Path, arch: Arch, suite: &str, series: &str) -> Result<PathBuf> {
    let tree = dir.join(format!("linux-{series}-{arch}"));
    if tree.exists() {
        return Ok(tree);
    }
    step(&format!("Downloading Linux {series} for {arch} from Debian"));
    let archive = Archive::open(&dir.join("apt"), suite, arch)?;
    let (prefix, flavour) = (format!("linux-image-{series}."), format!("-cloud-{arch}"));
    let numbers = |name: &String| -> Vec<u32> {
        name.split(|it: char| !it.is_ascii_digit()).flat_map(str::parse).collect()
    };
    let images = archive.names(&prefix)?.into_iter().filter(|name| name.ends_with(&flavour));
    let image = images.max_by_key(numbers);
    let image = image.with_context(|| format!("Debian's {suite} has no Linux {series}"))?;
    // From 6.19 that package only depends on these two.
    let parts = ["binary", "modules"].map(|part| image.replacen("image", part, 1));
    let is_split = archive.names(&parts[0])?.contains(&parts[0]);
    let draft = dir.join("linux-draft");
    archive.extract(if is_split { &parts } else { std::slice::from_ref(&image) }, &draft)?;
    if is_split {
        let release = image.trim_start_matches("linux-image-");
        fs::create_dir(draft.join("boot"))?;
        let file = draft.join(format!("usr/lib/modules/{release}/vmlinuz"));
        fs::rename(file, draft.join(format!("boot/vmlinuz-{release}")))?;
    }
    fs::rename(draft, &tree)?;
    Ok(tree)
}
