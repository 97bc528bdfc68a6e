//! Writes the man pages and the shell completions below a directory that stands for `/usr/share`.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_complete::Shell;
use levee::cli::Cli;

const COMPLETIONS: [(Shell, &str, &str); 3] = [
    (Shell::Bash, "bash-completion/completions", "levee"),
    (Shell::Fish, "fish/vendor_completions.d", "levee.fish"),
    (Shell::Zsh, "zsh/vendor-completions", "_levee"),
];

fn main() -> Result<()> {
    let share = PathBuf::from(std::env::args_os().nth(1).context("usage: manual DIR")?);
    let make = |dir: &str| fs::create_dir_all(share.join(dir)).map(|()| share.join(dir));
    clap_mangen::generate_to(Cli::command(), make("man/man1")?)?;
    for (shell, dir, name) in COMPLETIONS {
        let mut file = fs::File::create(make(dir)?.join(name))?;
        clap_complete::generate(shell, &mut Cli::command(), "levee", &mut file);
    }
    Ok(())
}
