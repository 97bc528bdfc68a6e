//! The agent's two servers: read-only HTTP, and a root-only socket for whatever changes state.

pub mod http;
pub mod metrics;
pub mod socket;

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use crate::status::Status;

pub type Latest = watch::Receiver<Arc<Status>>;

/// After a failed `accept`, as when descriptors have run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
