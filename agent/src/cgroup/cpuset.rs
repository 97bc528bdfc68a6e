//! A cgroup's CPUs, on cgroup v2.

use std::hash::BuildHasher;
use std::io;
use std::sync::LazyLock;

use levee_policies::units::CpuList;
use nix::libc;
use procfs::KernelVersion;
use rustc_hash::FxBuildHasher;

use super::Cgroup;

const CPUS: &str = "cpuset.cpus";
/// The attribute that marks a list as what Levee wrote in place of an empty one.
const LEFTOVER: &str = "user.levee.cpus";
const EFFECTIVE_CPUS: &str = "cpuset.cpus.effective";

/// Whether enabling the `cpuset` controller leaves the affinity of tasks alone. Before Linux 6.2 it
/// resets that for every task in each child of the cgroup, online tasks included.
pub fn is_safe_to_enable() -> bool {
    static IS_SAFE: LazyLock<bool> = LazyLock::new(|| {
        KernelVersion::current().is_ok_and(|version| version >= KernelVersion::new(6, 2, 0))
    });
    *IS_SAFE
}

impl Cgroup {
    fn cpu_list(&self, file: &str) -> io::Result<CpuList> {
        self.read(file)?.parse().map_err(io::Error::other)
    }

    pub(crate) fn effective_cpus(&self) -> io::Result<CpuList> {
        self.cpu_list(EFFECTIVE_CPUS)
    }

    /// Returns the CPUs that the cgroup's parent has to give. They leave out those of a sibling's
    /// partition, which the kernel would dissolve if this cgroup claimed them.
    pub(crate) fn available_cpus(&self) -> io::Result<CpuList> {
        self.open("..")?.effective_cpus()
    }

    /// Returns the CPUs that the cgroup is set to. What is left of a lifted pool counts as none.
    pub(crate) fn own_cpus(&self) -> io::Result<CpuList> {
        let own = self.cpu_list(CPUS)?;
        let is_leftover = self.attribute(LEFTOVER).is_some_and(|mark| mark == fingerprint(&own));
        Ok(if is_leftover { CpuList::default() } else { own })
    }

    /// Sets the cgroup's CPUs, or with an empty list lifts the setting. Most kernels refuse to
    /// empty the file while the cgroup has processes, so it then gets all of its parent's CPUs.
    pub(crate) fn set_cpus(&self, list: &str) -> io::Result<()> {
        match self.write(CPUS, &format!("{list}\n")) {
            Err(error) if list.is_empty() && error.raw_os_error() == Some(libc::ENOSPC) => {
                let all = self.available_cpus()?;
                // Without the mark, a later pool is refused if the parent has gained CPUs.
                let _ = self.set_attribute(LEFTOVER, &fingerprint(&all));
                self.write(CPUS, &all.to_string())
            }
            outcome => outcome.inspect(|()| self.remove_note(LEFTOVER)),
        }
    }
}

/// A list may be longer than an attribute's value.
fn fingerprint(cpus: &CpuList) -> String {
    format!("{:016x}", FxBuildHasher.hash_one(&cpus.0))
}
