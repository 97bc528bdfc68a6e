use levee_policies::memory::silence::State;
use levee_policies::units::Bytes;

use crate::fixtures::private;
use crate::world::World;

/// A job grows by 10 MiB a second, while the probe has counted `charged`.
fn is_silent_after(seconds: u64, charged: Option<Bytes>) -> bool {
    let (mut world, mut state) = (World::of(&["job"]), State::default());
    for second in 1..=seconds {
        world.tick();
        let job = world.get("job");
        (job.memory, job.signals.charged_bytes) = (private(10 * second), charged);
        world.judge(|interval, _| state.step(interval));
    }
    state.is_silent()
}

#[test]
fn a_probe_that_counts_nothing_while_work_grows_is_silent() {
    assert!(is_silent_after(7, Some(Bytes::ZERO)));
    assert!(!is_silent_after(6, Some(Bytes::ZERO)));
    assert!(!is_silent_after(60, Some(Bytes::mib(1))) && !is_silent_after(60, None));
}
