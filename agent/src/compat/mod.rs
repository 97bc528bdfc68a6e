//! The paths and the names that earlier releases offered. Nothing in Levee uses them.
#![allow(deprecated, reason = "this module defines the deprecated names")]

mod judge;
mod methods;

/// The modules that have moved, at the crate's root.
pub mod top_level {
    pub mod audit {
        pub use crate::model::audit::{Action, Record};
        pub use crate::record::account::Account;
        pub use crate::record::audit_log::{AuditLog, read};
    }

    pub mod checkpoint {
        pub use crate::model::status::ActiveTaint;
        pub use crate::record::checkpoint::Checkpoint;
    }

    pub use crate::model::config;

    pub mod control {
        pub use crate::daemon::control::{Source, run, vet};
    }

    pub mod flight {
        pub use crate::compat::judge::Judged;
        pub use crate::model::config::recorder::Settings;
        pub use crate::record::flight::{
            Change, Comparison, Decision, Pass, PoolKind, Recording, find, list, page, replay,
        };

        #[deprecated = "use `record::flight::Recorder`"]
        pub type Flight = crate::record::flight::Recorder;
    }

    pub mod journal {
        pub use crate::act::address::{Address, boot_id};
        pub use crate::act::journal::{Journal, inherit, undo, undo_inherited};
        pub use crate::model::audit::Undone;
    }

    pub mod judge {
        pub use levee_policies::contention::Slot;

        pub use crate::compat::judge::{Circumstances, Judge};

        #[deprecated = "use `levee_policies::engine::Plan`"]
        pub type Ruling = levee_policies::contention::TickDecisions;
    }

    pub mod privileges {
        pub use crate::sys::privileges::{
            CAP_IPC_LOCK, CAP_SYS_NICE, CAP_SYS_RESOURCE, harden, has_capability,
            in_host_pid_namespace, require_for_enforcing,
        };

        #[deprecated = "the agent does this itself when it has loaded the probes"]
        pub fn shed_heap() -> anyhow::Result<()> {
            crate::sys::privileges::run_and_release_heap(|| ())
        }
    }

    pub mod probes {
        pub use crate::model::status::{Mechanism, Probe, ProbeCost, ProbeState};
        pub use crate::observe::probes::{
            CounterMaps, KernelLog, Loaded, Marks, Permits, Probes, ReflexMaps, SYMBOLS_FIX,
            SYMBOLS_LOSS, Totals,
        };
    }

    pub mod reflex {
        pub use crate::daemon::reflex::{Event, Link, Reflex, Request};
        pub use crate::model::status::{PoolStatus, Report, Worst};

        #[deprecated = "only the agent itself has a use for it"]
        pub type Weights = crate::daemon::reflex::UsageCache;
    }

    pub use crate::model::roster;

    pub mod sense {
        pub use crate::observe::{node, scratch};

        pub mod machine {
            pub use crate::model::status::Attributes;
            pub use crate::observe::machine::{cpu, devices, disks_under};
        }

        pub mod oom {
            pub use crate::observe::oom::{Kills, OomCounters};
        }

        pub mod scope {
            pub use crate::model::scope::{Allowance, Scope};
        }

        pub mod snapshot {
            pub use crate::observe::snapshot::Sampler;
        }

        pub mod speed {
            pub use crate::observe::speed::Speed;
        }
    }

    pub use crate::model::status;
    pub use crate::sys::state_dir;

    pub mod throttler {
        pub use crate::act::throttler::{Report, Throttler, undo};
        pub use crate::model::status::InForce;

        #[deprecated = "only the agent itself has a use for it"]
        pub type Book = crate::act::throttler::AppliedLimits;
        #[deprecated = "only the agent itself has a use for it"]
        pub type Orders = crate::act::throttler::DesiredLimits;
    }

    pub mod top {
        pub use crate::cli::top::View;
        pub use crate::model::rates::{Rates, Signal};
    }
}

pub mod in_platform {
    pub use crate::model::status::label_value;
    pub use crate::model::survey::{Describe, OfflineRoot, Threshold};

    #[deprecated = "use `PlatformEvent`"]
    pub type News = crate::platform::PlatformEvent;
    #[deprecated = "use `model::survey::EvictionContract`"]
    pub type Terms = crate::model::survey::EvictionContract;
}

pub mod in_serve {
    #[deprecated = "use `ControlHandle`"]
    pub type Desk = crate::serve::ControlHandle;
    #[deprecated = "use `CommandRequest`"]
    pub type Order = crate::serve::CommandRequest;
}

pub mod in_yarn {
    use crate::platform::{self, yarn};
    use crate::sys::state_dir::StateDir;

    #[deprecated = "the agent does this for every platform that is not enabled"]
    pub async fn withdraw_in_time(dir: StateDir) {
        platform::withdraw_in_time(&yarn::DESCRIPTOR, dir).await;
    }
}
