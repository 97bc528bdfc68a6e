//! A workload. It joins the cgroup that it is given, then reads one [`Load`] from each line of its
//! input, and answers each with a number when it has finished. `load --here` joins no cgroup.
//! `load pod` takes its orders from a port instead, as does `load job`, which fails on `SIGTERM`.
//! `load container` takes them from a Unix socket, and `load pause` is a pod's sandbox.

mod background;
mod holding;
mod network;
mod pod;

use std::fs::{self, File};
use std::io::{self, BufRead, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::time::{Duration, Instant};
use std::{env, process, thread};

use anyhow::{Context, Result};
use levee_tests::{Load, Pages, ensure_guest, kernel, mib};
use memmap2::{Advice, MmapMut, MmapOptions};
use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{ForkResult, Pid, fork, setsid};

use self::background::Background;

const PAGE: usize = 4096;

fn main() -> Result<()> {
    ensure_guest()?;
    let cgroup =
        env::args().nth(1).context("usage: load --in CGROUP|--here|pod|job|container|pause")?;
    if let ("--in", Some(path)) = (cgroup.as_str(), env::args().nth(2)) {
        // The runner is exempt from the OOM killer, and children inherit that.
        kernel::write("/proc/self/oom_score_adj", 0)?;
        kernel::enter(&path, process::id())?;
        return serve();
    }
    if cgroup == "--here" { serve() } else { pod::run(&cgroup) }
}

fn serve() -> Result<()> {
    let (mut memory, mut background) = (Vec::new(), Background::default());
    for line in io::stdin().lock().lines() {
        println!("{}", perform(serde_json::from_str(&line?)?, &mut memory, &mut background)?);
    }
    Ok(())
}

fn perform(load: Load, memory: &mut Vec<MmapMut>, background: &mut Background) -> Result<i64> {
    match load {
        Load::Grow(bytes, pages) => memory.push(allocate(bytes, bytes, pages)?),
        Load::GrowUntilAvailable(floor) => loop {
            let available = kernel::available()?;
            if available <= floor {
                return Ok(available);
            }
            let step = ((available - floor) * 9 / 10).max(mib(1));
            let pages = if step > mib(100) { Pages::Huge } else { Pages::Small };
            memory.push(allocate(step, step, pages)?);
        },
        Load::GrowWatching(bytes) => {
            let mut least = i64::MAX;
            for _ in 0..bytes / mib(1) {
                memory.push(allocate(mib(1), mib(1), Pages::Small)?);
                least = least.min(kernel::available()?);
            }
            return Ok(least);
        }
        Load::Sparse(mapped, touched) => memory.push(allocate(mapped, touched, Pages::Small)?),
        Load::Churn(bytes, times) => {
            (0..times).try_for_each(|_| allocate(bytes, bytes, Pages::Small).map(drop))?
        }
        Load::Free => memory.clear(),
        Load::FreeLast => drop(memory.pop()),
        Load::Map(file) => memory.push(map(&File::options().read(true).write(true).open(file)?)?),
        Load::Lock => memory.iter().try_for_each(MmapMut::lock)?,
        Load::Sweep => loop {
            memory.iter_mut().for_each(|region| touch(region));
        },
        Load::Creep(rate) => loop {
            memory.push(allocate(rate / 10, rate / 10, Pages::Small)?);
            thread::sleep(Duration::from_millis(100));
        },
        Load::Pace(rate) => {
            let (began, step) =
                (Instant::now(), Duration::from_secs_f64(mib(1) as f64 / rate as f64));
            for count in 1.. {
                memory.push(allocate(mib(1), mib(1), Pages::Small)?);
                thread::sleep((began + step * count).saturating_duration_since(Instant::now()));
            }
        }
        Load::Read(file, passes) => {
            let mut sink = File::create("/dev/null")?;
            for _ in 0..passes {
                io::copy(&mut File::open(&file)?, &mut sink)?;
            }
        }
        Load::Write(file, bytes) => {
            let (mut file, block) =
                (File::options().create(true).append(true).open(file)?, vec![7; 256 << 10]);
            (0..bytes as usize / block.len()).try_for_each(|_| file.write_all(&block))?;
        }
        Load::ReadDirect(file, blocks) => {
            let mut file =
                File::options().read(true).custom_flags(nix::libc::O_DIRECT).open(file)?;
            let mut aligned = MmapMut::map_anon(64 << 10)?;
            (0..blocks).try_for_each(|_| file.read_exact(&mut aligned))?;
        }
        Load::WriteInBackground(file) => drop(thread::spawn(|| std::fs::write(file, "x"))),
        Load::Spin(cpu, milliseconds) => {
            let mut cpus = CpuSet::new();
            cpus.set(cpu)?;
            sched_setaffinity(Pid::from_raw(0), &cpus)?;
            let end = Instant::now() + Duration::from_millis(milliseconds);
            while Instant::now() < end {}
        }
        Load::Detach(children) => {
            for _ in 0..children {
                if is_child()? {
                    setsid()?;
                    loop {
                        thread::park();
                    }
                }
            }
        }
        Load::ForkForever => {
            if is_child()? {
                while is_child()? {}
                process::exit(0);
            }
        }
        Load::Exec(words) => {
            println!("0");
            return Err(process::Command::new(&words[0]).args(&words[1..]).exec().into());
        }
        Load::Exit => process::exit(0),
        Load::Repeat(task, threads, rest) => {
            background.start(&task, threads, Duration::from_millis(rest))
        }
        Load::Requests(task, rate) => {
            let mut random = fastrand::Rng::with_seed(1);
            background.start_open_loop(task, move || -(1.0 - random.f64()).ln() / f64::from(rate));
        }
        Load::EvenRequests(task, rate) => {
            background.start_open_loop(task, move || 1.0 / f64::from(rate))
        }
        Load::Serve(port) => network::serve(port, background.clone())?,
        Load::Rest => background.stop(),
        Load::Forget => background.rounds().clear(),
        Load::Rounds => return Ok(background.rounds().len() as i64),
        Load::Latency(share) => return background.latency(share),
        Load::Wander(parent, count, keep) => wander(&parent, count, keep)?,
        Load::Hold(how, bytes) => holding::hold(&how, bytes as usize)?,
        Load::Leak(how, rest) => loop {
            holding::hold(&how, mib(1) as usize)?;
            thread::sleep(Duration::from_millis(rest));
        },
        Load::Noise(bytes) => {
            let (mut region, mut page) = (allocate(bytes, 0, Pages::Small)?, [0; PAGE]);
            fastrand::Rng::with_seed(1).fill(&mut page);
            region.chunks_mut(PAGE).for_each(|it| it.copy_from_slice(&page));
            memory.push(region);
        }
        Load::IgnoreSigterm => SigSet::from(Signal::SIGTERM).thread_block()?,
    }
    Ok(0)
}

fn wander(parent: &str, count: u32, keep: bool) -> Result<()> {
    let (home, place) = (kernel::read("/proc/self/cgroup")?, |n| format!("{parent}/guest-{n}"));
    let leave = |n| if keep { Ok(()) } else { fs::remove_dir(kernel::cgroup(&place(n))) };
    for n in 0..count {
        fs::create_dir(kernel::cgroup(&place(n)))?;
        kernel::enter(&place(n), process::id())?;
        allocate(PAGE as i64, PAGE as i64, Pages::Small)?;
        n.checked_sub(1).map(leave).transpose()?;
    }
    kernel::enter(home.trim_start_matches("0::/"), process::id())?;
    Ok(leave(count - 1)?)
}

fn allocate(mapped: i64, touched: i64, pages: Pages) -> Result<MmapMut> {
    let mut options = MmapOptions::new();
    options.len(mapped as usize).no_reserve_swap();
    if let Pages::Populated = pages {
        nix::sys::prctl::set_thp_disable(true)?;
        return Ok(options.populate().map_anon()?);
    }
    let mut region = match pages {
        Pages::Shared => holding::map_shared_anonymous(mapped as usize)?,
        _ => options.map_anon()?,
    };
    region.advise(if let Pages::Huge = pages { Advice::HugePage } else { Advice::NoHugePage })?;
    touch(&mut region[..touched as usize]);
    Ok(region)
}

#[expect(unsafe_code, reason = "mapping a file is the behaviour under test")]
fn map(file: &File) -> Result<MmapMut> {
    // SAFETY: nothing else changes the file.
    Ok(unsafe { MmapOptions::new().populate().map_mut(file) }?)
}

fn touch(region: &mut [u8]) {
    region.iter_mut().step_by(PAGE).for_each(|byte| *byte = 1);
    std::hint::black_box(region);
}

#[expect(unsafe_code, reason = "forking is the behaviour under test")]
fn is_child() -> Result<bool> {
    // SAFETY: the loads that fork are never combined with those that start threads.
    Ok(matches!(unsafe { fork() }?, ForkResult::Child))
}
