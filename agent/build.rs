//! Compiles the probes, so that the agent can embed them, and lays out the agent's code.

use std::env;
use std::path::Path;

use anyhow::Result;

#[path = "../ebpf/compile.rs"]
mod compile;
mod on_demand;

fn main() -> Result<()> {
    let workspace = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    for source in ["ebpf", "common", "Cargo.lock"] {
        println!("cargo::rerun-if-changed={}", workspace.join(source).display());
    }
    // `OUT_DIR` is `<target>/<profile>/build/<package>/out`. A directory beside the profiles lets
    // them all share one build, and keeps clear of the lock that the outer cargo holds.
    let out_dir = env::var("OUT_DIR")?;
    let target_dir = Path::new(&out_dir).join("../../../../probes");
    let object = compile::build(&workspace, &target_dir, &env::var("CARGO_CFG_TARGET_ARCH")?)?;
    std::fs::copy(object, Path::new(&out_dir).join("probes.o"))?;

    // mold does not understand the script. Without it the agent locks all of its code.
    if !env::var("CARGO_ENCODED_RUSTFLAGS").is_ok_and(|flags| flags.contains("mold")) {
        let script = Path::new(&out_dir).join("on-demand.ld");
        std::fs::write(&script, on_demand::linker_script())?;
        println!("cargo::rustc-link-arg-bins=-Wl,-T,{}", script.display());
    }
    Ok(())
}
