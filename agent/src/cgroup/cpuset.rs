//! A cgroup's CPUs, on cgroup v2.

use std::io;

use levee_policies::units::CpuList;
use nix::libc;
use procfs::KernelVersion;

use super::Cgroup;

const CPUS: &str = "cpuset.cpus";
const EFFECTIVE_CPUS: &str = "cpuset.cpus.effective";

/// Whether enabling the `cpuset` controller leaves the affinity of tasks alone. Before Linux 6.2 it
/// resets that for every task in each child of the cgroup, online tasks included.
pub fn is_safe_to_enable() -> bool {
    KernelVersion::current().is_ok_and(|version| version >= KernelVersion::new(6, 2, 0))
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

    /// Returns the CPUs that the cgroup is set to, which is none if its setting restricts nothing.
    pub(crate) fn own_cpus(&self) -> io::Result<CpuList> {
        let own = self.cpu_list(CPUS)?;
        let is_open = own.is_empty() || self.available_cpus()?.without(&own).is_empty();
        Ok(if is_open { CpuList::default() } else { own })
    }

    /// Returns the CPUs that the cgroup is set to, even if they are all that its parent has.
    pub(crate) fn assigned_cpus(&self) -> CpuList {
        self.cpu_list(CPUS).unwrap_or_default()
    }

    /// Sets the cgroup's CPUs, or with an empty list lifts the setting. Most kernels refuse to
    /// empty the file while the cgroup has processes, so it then gets all of its parent's CPUs.
    pub(crate) fn set_cpus(&self, list: &str) -> io::Result<()> {
        match self.write(CPUS, &format!("{list}\n")) {
            Err(error) if list.is_empty() && error.raw_os_error() == Some(libc::ENOSPC) => {
                self.write(CPUS, &self.available_cpus()?.to_string())
            }
            outcome => outcome,
        }
    }
}
