//! Telling a job's owner of an eviction, in the journal of the job's own systemd unit.

use std::io;
use std::os::unix::net::UnixDatagram;
use std::path::Path;

use levee_policies::units::Name;

use crate::cgroup::systemd::{is_user_manager, unit_name};

const SOCKET: &str = "/run/systemd/journal/socket";
const WARNING: u8 = 4;

/// Adds a message to what `journalctl --unit` shows for the unit that holds `cgroup`, if one does.
/// It fails rather than wait for the journal.
pub fn write(cgroup: &Path, message: &Name) -> io::Result<()> {
    let parts = cgroup.iter().filter_map(|part| part.to_str());
    let mut units = parts.filter(|part| part.ends_with(".service") || part.ends_with(".scope"));
    let (field, unit) = match (units.next(), units.next()) {
        (Some(manager), Some(unit)) if is_user_manager(manager.as_ref()) => ("USER_UNIT", unit),
        (Some(unit), _) => ("UNIT", unit),
        (None, _) => return Ok(()),
    };
    // A `Name` has no line break, so it cannot begin another field.
    let unit = Name::new(unit_name(unit));
    let entry = format!(
        "MESSAGE={message}\nPRIORITY={WARNING}\nSYSLOG_IDENTIFIER=levee\nOBJECT_SYSTEMD_{field}={unit}\n"
    );
    let socket = UnixDatagram::unbound()?;
    socket.set_nonblocking(true)?;
    socket.send_to(entry.as_bytes(), SOCKET).map(drop)
}
