use std::time::Duration;

use levee_policies::memory::holds::{HeldProcess, Hold, Sender, Stopped};
use levee_policies::settings::{Memory, Mode};

use crate::fixtures::at;

const JOB: u32 = 40;
const RUNUSER: u32 = 30;
const SUDO: u32 = 20;
const SHELL: u32 = 10;
const OPERATOR: u32 = 99;

fn held() -> HeldProcess<'static> {
    HeldProcess { pid: JOB, ancestors: &[RUNUSER, SUDO, SHELL], since: at(5.0) }
}

fn by_itself(pid: u32, seconds: f64) -> Stopped {
    Stopped { pid, by_itself_at: Some(at(seconds)), by_other: None }
}

fn by(sender: u32, pid: u32) -> Stopped {
    Stopped { pid, by_itself_at: None, by_other: Some(Sender { pid: sender, is_certain: true }) }
}

#[test]
fn a_hold_lasts_while_it_is_needed_and_permitted_and_then_expires() {
    let settings = Memory::default();
    let hold = Hold { age: Duration::ZERO, is_short: true, is_doomed: false, is_permitted: true };
    assert!(!hold.is_over(&settings));
    assert!(!Hold { is_short: false, is_doomed: true, ..hold }.is_over(&settings));

    assert!(Hold { is_short: false, ..hold }.is_over(&settings));
    assert!(Hold { is_permitted: false, ..hold }.is_over(&settings));
    assert!(Hold { age: settings.max_hold.0, ..hold }.is_over(&settings));
    assert!(hold.is_over(&Memory { mode: Mode::Observe, ..settings }));
}

#[test]
fn wrappers_that_stopped_themselves_are_resumed_with_what_they_stopped() {
    let pipeline = 21;
    let stopped = [by_itself(RUNUSER, 5.1), by_itself(SUDO, 5.2), by(SUDO, pipeline)];
    assert_eq!(held().followers(&stopped), [RUNUSER, SUDO, pipeline]);
}

#[test]
fn what_stopped_for_another_reason_is_left_alone() {
    let stranger = 77;
    for stopped in [by_itself(RUNUSER, 4.0), by(OPERATOR, RUNUSER), by_itself(stranger, 5.1)] {
        assert!(held().followers(&[stopped]).is_empty(), "{stopped:?}");
    }
    assert!(held().followers(&[by(OPERATOR, RUNUSER), by_itself(SUDO, 5.2)]).is_empty());
}

#[test]
fn a_held_process_that_an_operator_stops_stays_stopped_with_its_wrapper() {
    let stopped = [by_itself(RUNUSER, 5.1), by(OPERATOR, JOB)];
    assert!(held().is_stopped_by_others(&stopped) && held().followers(&stopped).is_empty());
    assert!(!held().is_stopped_by_others(&[by_itself(SUDO, 5.1), by(SUDO, JOB)]));
}
