//! A simulated node, guarded by the real engine, memory rule and eviction ledger.
//!
//! Each seed gives one history: jobs and services that come, grow and go, platforms that refuse or
//! hang, limits that cannot be written, an operator, and an agent that crashes. The eight promises
//! of docs/security.md are checked after every step.
//!
//! The kernel, the undo journal and the agent's two loops are stand-ins, which the guest scenarios
//! cover. The agent's gate is left out, so here the rules alone must respect a pause.
//!
//! `full_node` is a second, finer model, of memory alone. It tests admission and parking.

mod agent;
mod events;
mod filling;
mod full_node;
mod node;
mod promises;
mod reflex;

use std::collections::BTreeMap;

use fastrand::Rng;

use crate::agent::{Agent, Bug};
use crate::promises::{Broken, Promise, Watcher};

/// Each step is one pass of the reflex, so a history lasts a simulated minute.
const STEPS: u32 = 240;
const HISTORIES: u64 = 3000;

/// How often each kind of thing has happened, over many histories.
type Counts = BTreeMap<String, u64>;

fn run_history(seed: u64, bug: Option<Bug>, counts: &mut Counts) -> Result<(), Broken> {
    let mut random = Rng::with_seed(seed);
    let mut node = events::new_node(&mut random);
    let (mut agent, mut watcher) = (Some(Agent::start(&mut node, bug)), Watcher::default());
    for _ in 0..STEPS {
        node.advance();
        events::disturb(&mut random, &mut node, &mut agent, bug);
        if let Some(agent) = &mut agent {
            agent.step(&mut node);
        }
        watcher.check(&node)?;
        for entry in node.log.drain(..) {
            *counts.entry(entry.kind()).or_default() += 1;
        }
    }
    Ok(())
}

fn run_until(is_enough: impl Fn(u64, &Counts) -> bool) -> Counts {
    let (mut counts, mut seed) = (Counts::new(), 0);
    while !is_enough(seed, &counts) {
        if let Err(broken) = run_history(seed, None, &mut counts) {
            panic!("with seed {seed}: {broken:?}");
        }
        seed += 1;
    }
    println!("{seed} histories: {counts:#?}");
    counts
}

#[test]
fn the_promises_hold_through_thousands_of_histories() {
    let counts = run_until(|histories, _| histories == HISTORIES);
    // A promise proves nothing unless the histories reach what it is about.
    for kind in [
        "ask",
        "crash",
        "evict for cpu",
        "evict for extreme-kill",
        "evict for need-to-stop",
        "evict for reserve",
        "failed throttle",
        "hold",
        "kill",
        "over budget",
        "refusal",
        "stuck",
        "taint",
        "terminate",
        "throttle",
    ] {
        assert!(counts.get(kind) >= Some(&20), "{kind} is too rare: {counts:#?}");
    }
}

#[test]
#[ignore = "the long form, which `cargo xtask test soak` runs"]
fn the_promises_hold_through_ten_thousand_crashes() {
    run_until(|histories, counts| histories >= 10 * HISTORIES && counts["crash"] >= 10_000);
}

fn first_promise_broken_by(bug: Bug) -> Option<Promise> {
    let broken = |seed| run_history(seed, Some(bug), &mut Counts::new()).err();
    (0..HISTORIES).find_map(broken).map(|broken| broken.promise)
}

#[test]
fn it_catches_a_failed_throttle_that_is_taken_for_a_real_one() {
    let broken = first_promise_broken_by(Bug::IgnoresFailedWrites);
    assert_eq!(broken, Some(Promise::EveryActionExplainsItself));
}

#[test]
fn it_catches_a_missing_history_that_is_taken_for_growth() {
    assert_eq!(first_promise_broken_by(Bug::StartsFromZero), Some(Promise::MissingIsNotZero));
}

#[test]
fn it_catches_kills_that_go_on_after_the_operator_has_stepped_in() {
    let broken = first_promise_broken_by(Bug::KeepsKilling);
    let expected = [Some(Promise::OperatorCanStopIt), Some(Promise::OnlineWorkIsLeftAlone)];
    assert!(expected.contains(&broken), "{broken:?}");
}
