use levee_policies::settings::OomTaint;
use levee_policies::taints::{Cause, Change, Oom};

use crate::fixtures::{at, node};

#[test]
fn the_oom_taint_clears_only_after_an_unbroken_calm() {
    let mut taint = Oom::default();
    let mut step = |cause, available: Option<u64>, seconds| {
        let pools = available.map(|it| [node(it)]);
        taint.step(&OomTaint::default(), cause, pools.as_ref().map(|it| &it[..]), at(seconds))
    };
    assert_eq!(step(Some(Cause::KernelOom), Some(1500), 0.0), Some(Change::Set(Cause::KernelOom)));
    assert_eq!(step(Some(Cause::NoRelief), Some(1500), 1.0), None);
    // High use, and a reading that is missing, each start the wait again.
    for (available, seconds) in [
        (Some(1500), 2.0),
        (Some(350), 50.0),
        (Some(1500), 70.0),
        (None, 120.0),
        (Some(1500), 140.0),
    ] {
        assert_eq!(step(None, available, seconds), None);
    }
    assert_eq!(step(None, Some(1500), 199.0), None);
    assert_eq!(step(None, Some(1500), 200.0), Some(Change::Cleared));
}
