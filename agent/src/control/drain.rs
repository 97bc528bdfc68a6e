//! Carrying out NeedToStop: timing the drain, and running the operator's stop command.

use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use levee_policies::decision::Eviction;
use levee_policies::drain::{self, Settings, Step};
use levee_policies::eviction::Docket;
use levee_policies::settings::Mode;
use levee_policies::taints::Taint;

use super::store::Store;
use crate::audit::{Action, Record};
use crate::sys;

const COMMAND_DEADLINE: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct Drain {
    /// The taint's time as stored, its age when first seen, and when that was. The wall clock is
    /// read only once, so that a jump cannot cut the drain short.
    clock: Option<(String, Duration, Instant)>,
    /// An observing rule has said that it would run the command.
    reported: bool,
    running: Option<(Child, Instant)>,
}

impl Drain {
    pub fn step(
        &mut self,
        settings: &Settings,
        docket: &Docket<'_>,
        store: &mut Store,
    ) -> Vec<Eviction> {
        self.follow_command(store);
        let Some(since) = store.checkpoint.taint(Taint::NeedToStop).map(|it| &it.since) else {
            return Vec::new();
        };
        self.clock.take_if(|(seen, ..)| seen != since);
        self.reported &= self.clock.is_some();
        let (_, age, seen) = self.clock.get_or_insert_with(|| {
            let age = humantime::parse_rfc3339(since).ok().and_then(|time| time.elapsed().ok());
            (since.clone(), age.unwrap_or_default(), Instant::now())
        });
        match drain::step(settings, *age + seen.elapsed(), docket) {
            Step::Evict(evictions) => return evictions,
            Step::Drained if !store.checkpoint.stop_command_ran => {
                self.run_command(settings, store)
            }
            Step::Drained | Step::Wait => {}
        }
        Vec::new()
    }

    fn run_command(&mut self, settings: &Settings, store: &mut Store) {
        let words = &settings.stop_command;
        let Some((program, arguments)) = words.split_first() else { return };
        if settings.mode != Mode::Enforce {
            if !std::mem::replace(&mut self.reported, true) {
                let record = Record::new(Action::StopCommand, format!("would have run {words:?}"));
                store.audit(Record { dry_run: true, ..record });
            }
            return;
        }
        store.checkpoint.stop_command_ran = true;
        store.save();
        let mut command = Command::new(program);
        let summary = match sys::without_oom_exemption(command.args(arguments).stdin(Stdio::null()))
            .spawn()
        {
            Ok(child) => {
                self.running = Some((child, Instant::now()));
                format!("no offline work is left, so {words:?} was started")
            }
            Err(error) => format!("FAILED ({error}): {words:?} could not be started"),
        };
        store.audit(Record::new(Action::StopCommand, summary));
    }

    fn follow_command(&mut self, store: &Store) {
        let Some((child, began)) = &mut self.running else { return };
        if began.elapsed() >= COMMAND_DEADLINE {
            // It may have just ended, which the next line finds.
            let _ = child.kill();
        }
        if let Ok(Some(status)) = child.try_wait() {
            let verdict =
                if status.success() { "succeeded".into() } else { format!("FAILED: {status}") };
            store.audit(Record::new(Action::StopCommand, format!("the stop command {verdict}")));
            self.running = None;
        }
    }
}
