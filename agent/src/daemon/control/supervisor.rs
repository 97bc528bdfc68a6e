//! Telling systemd how the agent is doing. Under any other supervisor this does nothing.

use sd_notify::NotifyState;

pub fn tell(state: NotifyState<'_>) {
    // If it cannot be told, it restarts the agent, and says why itself.
    let _ = sd_notify::notify(&[state]);
}
