//! The parts of the running program and of the C library that the reflex may need.

use std::fs::File;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result};
use object::elf::{FileHeader64, SHF_ALLOC, SHF_TLS};
use object::read::elf::{FileHeader, SectionHeader};
use object::{NativeEndian, ReadCache};
use procfs::process::{MMapPath, Process};

/// The sections that the reflex can do without. `.text_on_demand` and `.rodata_on_demand` come from
/// the linker script in `on_demand.rs`, and `.rodata_on_demand` also holds the probes. The others serve
/// only the dynamic loader and the unwinding of a stack.
const ON_DEMAND: &str = "
    .text_on_demand .rodata_on_demand .eh_frame .eh_frame_hdr .gcc_except_table .interp
    .dynsym .dynstr .hash .gnu.hash .gnu.version .rela.dyn .rela.plt
";

/// Returns the addresses of the sections that must stay in memory.
pub(super) fn needed_by_reflex() -> Result<Vec<Range<u64>>> {
    let base = super::load_address().context("the program has no headers")?;
    let mut sections = needed_of(Path::new("/proc/self/exe"), base)?;
    for map in Process::myself()?.maps()?.into_iter().filter(|map| map.offset == 0) {
        if let MMapPath::Path(file) = &map.pathname
            && file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"libc."))
        {
            sections.extend(needed_of(file, map.address.0)?);
        }
    }
    Ok(sections)
}

/// Returns the needed sections of an ELF file that is loaded at the address `base`.
fn needed_of(file: &Path, base: u64) -> Result<Vec<Range<u64>>> {
    let (file, endian) = (ReadCache::new(File::open(file)?), NativeEndian);
    let table = FileHeader64::parse(&file)?.sections(endian, &file)?;
    let needed = table.iter().filter(|section| {
        let name = table.section_name(endian, section).unwrap_or_default();
        // Each thread has its own copy of a thread-local section.
        section.sh_flags(endian) & u64::from(SHF_ALLOC | SHF_TLS) == u64::from(SHF_ALLOC)
            && ON_DEMAND.split_whitespace().all(|it| it.as_bytes() != name)
    });
    Ok(Vec::from_iter(needed.map(|section| {
        let start = base + section.sh_addr(endian);
        start..start + section.sh_size(endian)
    })))
}
