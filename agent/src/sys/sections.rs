//! The read-only sections of the running program, and which of them the reflex can do without.

use std::fs::File;
use std::ops::Range;

use anyhow::{Context, Result};
use object::elf::{FileHeader64, SHF_ALLOC, SHF_WRITE};
use object::read::elf::{FileHeader, SectionHeader};
use object::{NativeEndian, ReadCache};

/// The sections that are not locked at the start. `.text_on_demand` and `.rodata_on_demand` come from
/// the linker script in `on_demand.rs`, and `.rodata_on_demand` also holds the probes. The others serve
/// only the program's loader and the unwinding of a stack.
const ON_DEMAND: [&str; 6] = [
    ".text_on_demand",
    ".rodata_on_demand",
    ".rela.dyn",
    ".eh_frame",
    ".eh_frame_hdr",
    ".gcc_except_table",
];

pub struct ReadOnlySection {
    addresses: Range<u64>,
    /// Whether the section may be left on disk until it is used.
    pub is_on_demand: bool,
}

impl ReadOnlySection {
    pub fn all() -> Result<Vec<Self>> {
        let file = ReadCache::new(File::open("/proc/self/exe")?);
        let endian = NativeEndian;
        let table = FileHeader64::parse(&file)?.sections(endian, &file)?;
        let base = super::load_address().context("the program has no headers")?;
        let read_only = table.iter().filter(|section| {
            section.sh_flags(endian) & u64::from(SHF_ALLOC | SHF_WRITE) == u64::from(SHF_ALLOC)
        });
        Ok(Vec::from_iter(read_only.map(|section| {
            let start = base + section.sh_addr(endian);
            let name = table.section_name(endian, section).unwrap_or_default();
            Self {
                addresses: start..start + section.sh_size(endian),
                is_on_demand: ON_DEMAND.iter().any(|it| it.as_bytes() == name),
            }
        })))
    }

    pub fn addresses(&self) -> Range<u64> {
        self.addresses.clone()
    }
}
