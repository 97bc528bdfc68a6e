//! Threads that repeat a task, and time each round.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{process, thread};

use anyhow::{Result, ensure};
use levee_tests::{Pages, Task};
use memmap2::MmapMut;
use nix::time::ClockId;

use crate::network;

const BLOCK: u64 = 4096;

#[derive(Clone, Default)]
pub struct Background {
    rounds: Arc<Mutex<Vec<Duration>>>,
    /// Threads end when it changes.
    generation: Arc<AtomicU64>,
}

impl Background {
    pub fn start(&mut self, task: &Task, threads: u32, rest: Duration) {
        let generation = self.generation.load(Relaxed);
        for index in 0..threads {
            let (shared, task) = (self.clone(), task.clone());
            let repeat = move || -> Result<()> {
                let mut round = prepare(&task, index.into())?;
                while shared.generation.load(Relaxed) == generation {
                    let began = Instant::now();
                    round()?;
                    shared.rounds().push(began.elapsed());
                    thread::sleep(rest);
                }
                Ok(())
            };
            spawn(repeat);
        }
    }

    /// `gap` gives the seconds from each round's due time to the next one's.
    pub fn start_open_loop(&mut self, task: Task, mut gap: impl FnMut() -> f64 + Send + 'static) {
        let (shared, generation) = (self.clone(), self.generation.load(Relaxed));
        spawn(move || {
            let mut round = prepare(&task, 0)?;
            let mut due = Instant::now();
            while shared.generation.load(Relaxed) == generation {
                thread::sleep(due.saturating_duration_since(Instant::now()));
                round()?;
                shared.rounds().push(due.elapsed());
                due += Duration::from_secs_f64(gap());
            }
            Ok(())
        });
    }

    pub fn stop(&mut self) {
        self.generation.fetch_add(1, Relaxed);
    }

    pub fn rounds(&self) -> MutexGuard<'_, Vec<Duration>> {
        self.rounds.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// By nearest rank.
    pub fn latency(&self, share: f64) -> Result<i64> {
        let mut rounds = self.rounds().clone();
        ensure!(!rounds.is_empty(), "no round has finished");
        rounds.sort();
        Ok(rounds[((rounds.len() as f64 * share).ceil() as usize).saturating_sub(1)].as_micros()
            as i64)
    }
}

/// Runs `work` on a thread. If it fails, the process ends.
fn spawn(work: impl FnOnce() -> Result<()> + Send + 'static) {
    thread::spawn(move || {
        if let Err(error) = work() {
            eprintln!("a background task failed: {error:#}");
            process::exit(1);
        }
    });
}

pub type Round = Box<dyn FnMut() -> Result<()>>;

fn prepare(task: &Task, mut seed: u64) -> Result<Round> {
    let mut random = move || {
        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        std::hint::black_box(seed >> 33)
    };
    let append = |path| File::options().create(true).append(true).open(path);
    Ok(match task {
        Task::Compute => Box::new(move || {
            std::hint::black_box((0..1_000_000).map(|_| random()).max());
            Ok(())
        }),
        &Task::Burn(microseconds) => Box::new(move || {
            let used = || ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from);
            let end = used()? + Duration::from_micros(microseconds);
            while used()? < end {
                std::hint::black_box((0..1000).map(|_| random()).max());
            }
            Ok(())
        }),
        &Task::Ask(server) => network::ask(server)?,
        &Task::Upload(server) => network::upload(server)?,
        &Task::Download(server) => network::download(server)?,
        &Task::Datagrams(server) => network::datagrams(server)?,
        &Task::Fault(bytes) => {
            Box::new(move || crate::allocate(bytes, bytes, Pages::Small).map(drop))
        }
        Task::Seek(path) | Task::Scribble(path) => {
            let writes = matches!(task, Task::Scribble(_));
            let mut file = File::options()
                .read(true)
                .write(writes)
                .custom_flags(nix::libc::O_DIRECT)
                .open(path)?;
            let blocks = file.seek(SeekFrom::End(0))? / BLOCK;
            let mut aligned = MmapMut::map_anon(BLOCK as usize)?;
            Box::new(move || match random() % blocks * BLOCK {
                offset if writes => Ok(file.write_all_at(&aligned, offset)?),
                offset => Ok(file.read_exact_at(&mut aligned, offset)?),
            })
        }
        Task::Scan(path) => {
            let (mut file, mut buffer) = (File::open(path)?, vec![0; 1 << 20]);
            Box::new(move || if file.read(&mut buffer)? == 0 { Ok(file.rewind()?) } else { Ok(()) })
        }
        Task::Append(path, bytes) => {
            let (mut file, block) = (append(path)?, vec![7; *bytes as usize]);
            Box::new(move || Ok(file.write_all(&block)?))
        }
        Task::Commit(path) => {
            let mut file = append(path)?;
            Box::new(move || {
                Ok(file.write_all(&[7; BLOCK as usize]).and_then(|()| file.sync_all())?)
            })
        }
    })
}
