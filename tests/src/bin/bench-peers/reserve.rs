//! The smallest reserve with which each guard keeps a service from harm.

use std::collections::BTreeMap;

use anyhow::Result;
use levee_tests::{Scorecard, kernel, mib, table};
use serde_json::json;

use crate::arena::{Arena, Run, Runaway};
use crate::guard::Guard;

const MIN_FREE: &str = "/proc/sys/vm/min_free_kbytes";
const RUNS: usize = 10;
const HEADROOM: i64 = mib(250);
const LONGEST_STALL_MS: f64 = 50.0;
/// In MiB.
const LADDER: [i64; 15] = [1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 256, 384, 512, 768, 1024];

pub fn measure(card: &mut Scorecard) -> Result<()> {
    let mut arena = Arena::new()?;
    climb(&mut arena, card)?;
    // The kernel's own formula, which it overrides where transparent huge pages are on. What lies
    // below the watermarks is a reserve too, and one that is not counted as available.
    let plain = (16 * kernel::figure("/proc/meminfo", "MemTotal:")?).isqrt();
    kernel::write(MIN_FREE, plain)?;
    climb(&mut arena, card)
}

fn climb(arena: &mut Arena, card: &mut Scorecard) -> Result<()> {
    let setting = format!("min_free_kbytes={}", kernel::read(MIN_FREE)?);
    println!("\nWith {setting}");
    let (mut smallest, mut trials) = (BTreeMap::new(), Vec::new());
    for reserve in LADDER {
        // A guard that has no line does the same at every reserve, so one trial tells all.
        let is_open =
            |it: &Guard| !smallest.contains_key(it) && (it.has_line() || reserve == LADDER[0]);
        let open: Vec<_> = Guard::ALL.into_iter().filter(is_open).collect();
        for guard in open {
            arena.leave(mib(reserve) + HEADROOM)?;
            let harm = trial(arena, guard, mib(reserve))?;
            println!("{guard} at {reserve} MiB: {}", harm.as_deref().unwrap_or("no harm"));
            smallest.extend(harm.is_none().then_some((guard, reserve)));
            trials.push(json!({"guard": guard, "reserve_mib": reserve, "harm": harm}));
        }
    }

    let most = LADDER[LADDER.len() - 1];
    let row = |guard: Guard| {
        let failed = if guard.has_line() {
            format!("over {most} MiB")
        } else {
            "none: it has no line".into()
        };
        [guard.to_string(), smallest.get(&guard).map_or(failed, |it| format!("{it} MiB"))]
    };
    println!("\n{}", table(["Guard", "Smallest safe reserve"], Guard::ALL.map(row).into()));
    let best_peer =
        Guard::PEERS.iter().filter_map(|peer| smallest.get(peer)).min().unwrap_or(&most);
    let ours = smallest.get(&Guard::Levee).map_or(f64::NAN, |it| *it as f64);
    card.at_most(
        &format!("Smallest safe reserve with {setting}, against half the best peer's"),
        ours,
        *best_peer as f64 / 2.0,
        "MiB",
    );
    card.detail(&setting, trials);
    Ok(())
}

/// The first harm in [`RUNS`] runs, which take each runaway in turn.
fn trial(arena: &mut Arena, guard: Guard, reserve: i64) -> Result<Option<String>> {
    let _running = guard.start(reserve)?;
    for runaway in Runaway::AT_FULL_SPEED.into_iter().cycle().take(RUNS) {
        let Run { kernel_kills, stall_ms, .. } = arena.run(runaway, reserve)?;
        if kernel_kills > 0 || stall_ms > LONGEST_STALL_MS {
            return Ok(Some(format!(
                "{kernel_kills} kernel kill(s) and {stall_ms:.0} ms of stall, by {runaway}"
            )));
        }
    }
    Ok(None)
}
