//! On a kernel booted with `psi=0`.

use anyhow::Result;
use levee_tests::Node;

#[test]
fn stalls_are_measured_all_the_same() -> Result<()> {
    let node = Node::guarded()?;

    let (service, stalled) = crate::signals::thrash(&node)?;

    assert!(service.figure("memory.pressure", "total=").is_err(), "PSI is on");
    assert!(stalled > 0.05, "{stalled} s");
    Ok(())
}
