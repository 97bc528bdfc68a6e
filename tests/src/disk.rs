//! The guest's slow disk, and the ways of layering it.

use std::fs;
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::{Load, Node, Task, Workload, kernel, run};

/// Blank, and limited by QEMU to [`SLOW_IOPS`] requests and 20 MB a second.
pub const SLOW_DISK: &str = "/dev/vdb";
pub const SLOW_IOPS: f64 = 500.0;

impl Node {
    /// A device-mapper volume on a partition of the slow disk.
    pub fn mapped_volume(&self) -> Result<PathBuf> {
        let partition = &self.slow_partitions(1)?[0];
        kernel::load_module("drivers/md/dm-mod")?;
        fs::write("/tmp/table", format!("0 2097152 linear {partition} 0"))?;
        self.change(
            "dmsetup --noudevsync create volume /tmp/table",
            "dmsetup --noudevsync remove volume",
        )?;
        Ok("/dev/dm-0".into())
    }

    /// New partitions of the slow disk, of a gibibyte each.
    pub fn slow_partitions(&self, count: usize) -> Result<Vec<String>> {
        fs::write("/tmp/partitions", "size=2097152\n".repeat(count))?;
        let table = fs::File::open("/tmp/partitions")?;
        let mut sfdisk = std::process::Command::new("sfdisk");
        let options = ["--quiet", "--wipe=always", "--wipe-partitions=always", SLOW_DISK];
        ensure!(sfdisk.args(options).stdin(table).status()?.success());
        let partitions: Vec<_> = (1..=count).map(|number| format!("{SLOW_DISK}{number}")).collect();
        crate::set_up_until("the partitions", || {
            Ok(partitions.iter().all(|it| Path::new(it).exists()))
        })?;
        Ok(partitions)
    }

    /// Swaps to a device or a file until the scenario ends.
    pub fn swap_to(&self, device: &str) -> Result<()> {
        run(&format!("busybox mkswap {device}"))?;
        self.change(&format!("busybox swapon {device}"), &format!("busybox swapoff {device}"))
    }

    pub fn swap_to_zram(&self) -> Result<()> {
        let modules = [
            "mm/zsmalloc",
            "lib/lz4/lz4_compress",
            "lib/lz4/lz4hc_compress",
            "drivers/block/zram/zram",
        ];
        modules.into_iter().try_for_each(kernel::load_module)?;
        kernel::write("/sys/block/zram0/reset", 1)?;
        kernel::write("/sys/block/zram0/disksize", "4G")?;
        self.swap_to("/dev/zram0")
    }

    /// A new ext4 on the slow disk, mounted with these options.
    pub fn slow_filesystem(&self, options: &str) -> Result<PathBuf> {
        run(&format!("mke2fs -q -F -t ext4 -N 1000 -J size=16 -E nodiscard {SLOW_DISK}"))?;
        self.mount("/run/slow", &format!("-o noinit_itable,{options} {SLOW_DISK}"))
    }

    /// `what` is the rest of the `mount` command.
    pub fn mount(&self, place: &str, what: &str) -> Result<PathBuf> {
        fs::create_dir_all(place)?;
        self.change(&format!("busybox mount {what} {place}"), &format!("busybox umount {place}"))?;
        Ok(place.into())
    }

    /// A service that reads about forty blocks a second.
    pub fn disk_service(&self, device: impl Into<PathBuf>) -> Result<Workload> {
        self.after("service", Load::Repeat(Task::Seek(device.into()), 1, 20))
    }
}

impl Workload {
    /// The number after `key` on the slow disk's line of its `io.stat`.
    pub fn disk_figure(&self, key: &str) -> Result<i64> {
        self.figure_of_disk("vdb", key)
    }

    /// On cgroup v1 it knows only of reads.
    pub fn figure_of_disk(&self, disk: &str, key: &str) -> Result<i64> {
        let device = kernel::read(format!("/sys/block/{disk}/dev"))? + " ";
        if kernel::is_legacy() {
            let file = if key == "rios=" { "io_serviced" } else { "io_service_bytes" };
            return self.figure(&format!("blkio.throttle.{file}"), &format!("{device}Read "));
        }
        let stat = self.get("io.stat")?;
        let line = stat.lines().find(|line| line.starts_with(&device)).context("no IO yet")?;
        Ok(line.split(' ').find_map(|pair| pair.strip_prefix(key)).context("no figure")?.parse()?)
    }

    /// How much that rises in each of the next two seconds.
    pub fn disk_rate(&self, key: &str) -> Result<f64> {
        let (before, began) = (self.disk_figure(key)?, Instant::now());
        sleep(Duration::from_secs(2));
        Ok((self.disk_figure(key)? - before) as f64 / began.elapsed().as_secs_f64())
    }
}

impl Load {
    /// `fio`, with as many random reads in flight as sixteen busy readers would have.
    pub fn flood(device: &Path) -> Self {
        Self::exec(&format!(
            "fio --name=flood --filename={} --readonly --rw=randread --bs=4k --direct=1 \
             --ioengine=libaio --iodepth=512 --thread --time_based --runtime=1h --output=/dev/null",
            device.display()
        ))
    }
}
