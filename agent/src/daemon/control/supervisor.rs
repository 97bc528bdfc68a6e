//! Telling systemd how the agent is doing. Under any other supervisor this does nothing.

use sd_notify::NotifyState;

pub fn tell(state: NotifyState<'_>) {
    // If systemd cannot be notified, it restarts the agent and logs the reason itself.
    let _ = sd_notify::notify(&[state]);
}
