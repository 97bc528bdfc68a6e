//! Taking memory in each of the ways that Linux offers. None of it is given back before the end.
#![expect(unsafe_code, reason = "these system calls are the behaviour under test")]

use std::fs::{self, File};
use std::io::{self, Write};
use std::mem::forget;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::ptr;

use anyhow::{Result, ensure};
use levee_tests::{Holding, run};
use memmap2::{Advice, MmapOptions};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl, posix_fallocate};
use nix::libc;
use nix::sched::{CloneFlags, unshare};

use crate::{PAGE, touch};

const MIB: usize = 1 << 20;

pub fn hold(how: &Holding, bytes: usize) -> Result<()> {
    match how {
        Holding::PageTables => {
            // Each read maps the zero page, through a table of its own.
            let region =
                MmapOptions::new().len(bytes / PAGE * 2 * MIB).no_reserve_swap().map_anon()?;
            region.advise(Advice::NoHugePage)?;
            std::hint::black_box(region.iter().step_by(2 * MIB).max());
            forget(region);
        }
        Holding::Pipe => fill(pipe(bytes)?, bytes)?,
        Holding::Socket => {
            let (sender, receiver) = UnixStream::pair()?;
            set_option(&sender, libc::SOL_SOCKET, libc::SO_SNDBUFFORCE, bytes as libc::c_int)?;
            forget(receiver);
            fill(sender, bytes)?;
        }
        Holding::SharedAnonymous => {
            let mut region = map_shared_anonymous(bytes)?;
            touch(&mut region);
            forget(region);
        }
        Holding::Memfd => {
            // SAFETY: the name is a C string, and nothing else owns the new descriptor.
            let file = unsafe {
                File::from_raw_fd(Errno::result(libc::memfd_create(c"held".as_ptr(), 0))?)
            };
            forget(allocated(file, bytes)?);
        }
        Holding::UnlinkedOpen(dir) => forget(unlinked(dir, bytes)?),
        Holding::UnlinkedMapped(dir) => {
            let file = unlinked(dir, bytes)?;
            // SAFETY: nothing else has the file. No page of it is touched through the mapping.
            forget(unsafe { MmapOptions::new().map_mut(&file) }?);
        }
        Holding::PrivateTmpfs => {
            unshare(CloneFlags::CLONE_NEWNS)?;
            run("busybox mount --make-rprivate /")?;
            run("busybox mount -t tmpfs tmpfs /scratch")?;
            allocated(File::create("/scratch/held")?, bytes)?;
        }
        // SAFETY: the segment is as long as the slice, and is never detached.
        Holding::Segment(is_removed) => unsafe {
            let id = Errno::result(libc::shmget(libc::IPC_PRIVATE, bytes, 0o600))?;
            let start = Errno::result(libc::shmat(id, ptr::null(), 0))?;
            if *is_removed {
                Errno::result(libc::shmctl(id, libc::IPC_RMID, ptr::null_mut()))?;
            }
            touch(std::slice::from_raw_parts_mut(start.cast(), bytes));
        },
        // SAFETY: each message is a positive type followed by more bytes than are sent.
        Holding::MessageQueue => unsafe {
            let (id, message) =
                (Errno::result(libc::msgget(libc::IPC_PRIVATE, 0o600))?, [1_i64; 512]);
            for _ in 0..bytes / PAGE {
                Errno::result(libc::msgsnd(id, message.as_ptr().cast(), 4000, libc::IPC_NOWAIT))?;
            }
        },
        Holding::HugePages => {
            let mut region = MmapOptions::new().len(bytes).huge(None).map_anon()?;
            touch(&mut region);
            forget(region);
        }
        Holding::PacketRing => {
            // SAFETY: nothing else owns the new descriptor.
            let socket = unsafe {
                File::from_raw_fd(Errno::result(libc::socket(libc::AF_PACKET, libc::SOCK_RAW, 0))?)
            };
            let (size, count) = (PAGE as u32, (bytes / PAGE) as u32);
            set_option(
                &socket,
                libc::SOL_PACKET,
                libc::PACKET_RX_RING,
                [size, count, size, count],
            )?;
            forget(socket);
        }
        Holding::SplicedCache(file) => {
            // The kernel allocates a pipe's table of pages in one piece, which limits its size.
            let file = File::open(file)?;
            (0..bytes / (16 * MIB)).try_for_each(|_| splice_into_pipe(&file, 16 * MIB))?;
        }
    }
    Ok(())
}

/// The kernel makes a shared mapping of `/dev/zero` anonymous.
pub fn map_shared_anonymous(bytes: usize) -> Result<memmap2::MmapMut> {
    let zero = File::options().read(true).write(true).open("/dev/zero")?;
    // SAFETY: nothing else has the mapping.
    Ok(unsafe { MmapOptions::new().len(bytes).no_reserve_swap().map_mut(&zero) }?)
}

fn pipe(bytes: usize) -> Result<io::PipeWriter> {
    let (reader, writer) = io::pipe()?;
    fcntl(&writer, FcntlArg::F_SETPIPE_SZ(bytes as libc::c_int))?;
    forget(reader);
    Ok(writer)
}

fn splice_into_pipe(file: &File, bytes: usize) -> Result<()> {
    let (pipe, mut left) = (pipe(bytes)?, bytes);
    while left > 0 {
        let (from, to, nowhere) = (file.as_raw_fd(), pipe.as_raw_fd(), ptr::null_mut());
        // SAFETY: the offsets may be null.
        let moved = Errno::result(unsafe { libc::splice(from, nowhere, to, nowhere, left, 0) })?;
        ensure!(moved > 0, "the file is too short");
        left -= moved as usize;
    }
    forget(pipe);
    Ok(())
}

fn fill(mut sink: impl Write, bytes: usize) -> Result<()> {
    let block = vec![7; MIB];
    (0..bytes / MIB).try_for_each(|_| sink.write_all(&block))?;
    forget(sink);
    Ok(())
}

fn allocated(file: File, bytes: usize) -> Result<File> {
    posix_fallocate(&file, 0, bytes as i64)?;
    Ok(file)
}

fn unlinked(dir: &Path, bytes: usize) -> Result<File> {
    let path = dir.join(format!("held-{}", std::process::id()));
    let file = File::options().create_new(true).read(true).write(true).open(&path)?;
    fs::remove_file(path)?;
    allocated(file, bytes)
}

fn set_option<T>(
    socket: &impl AsRawFd,
    level: libc::c_int,
    name: libc::c_int,
    value: T,
) -> Result<()> {
    let (value, size) = ((&raw const value).cast(), size_of::<T>() as libc::socklen_t);
    // SAFETY: the pointer and the size are those of `value`.
    Ok(Errno::result(unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, value, size) })
        .map(drop)?)
}
