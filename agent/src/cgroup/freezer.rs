//! Freezing a cgroup, which neither its processes nor their parents can see. Cgroup v1 has no
//! freezer that Levee can use, since its frozen processes cannot be killed.

use std::io;

use super::{Cgroup, is_gone};

const FILE: &str = "cgroup.freeze";
/// The extended attribute that Levee sets before it freezes a cgroup. `docker pause` and
/// `systemctl freeze` write the same file, and what they have frozen must stay frozen.
const FROZEN_BY_LEVEE: &str = "user.levee.frozen";

impl Cgroup {
    /// Freezes the cgroup. Returns false, and changes nothing, if it is frozen already.
    pub fn freeze(&self) -> io::Result<bool> {
        if self.read(FILE)?.trim() == "1" {
            return Ok(false);
        }
        self.set_attribute(FROZEN_BY_LEVEE, "1")?;
        self.write(FILE, "1").inspect_err(|_| self.remove_note(FROZEN_BY_LEVEE)).map(|()| true)
    }

    /// Undoes [`Self::freeze`], and returns whether there was anything to undo.
    pub fn thaw(&self) -> io::Result<bool> {
        if self.attribute(FROZEN_BY_LEVEE).is_none() {
            return Ok(false);
        }
        match self.write(FILE, "0") {
            Err(error) if !is_gone(&error) => return Err(error),
            _ => self.remove_note(FROZEN_BY_LEVEE),
        }
        Ok(true)
    }
}
