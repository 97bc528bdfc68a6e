//! Reading JSON lines from a file that a crash may have damaged.

use std::io::{self, BufRead, Read};

/// The longest line that is returned whole. A longer one is returned in pieces, none of which will parse.
const MAX_LINE: u64 = 64 << 20;

/// Each line that is not blank, with its number. A filesystem may leave zeros where a crash cut a
/// write short, so those count as blank too.
pub fn json_lines(mut file: impl BufRead) -> impl Iterator<Item = io::Result<(usize, Vec<u8>)>> {
    let is_blank = |byte: &u8| *byte == 0 || byte.is_ascii_whitespace();
    let mut number = 1;
    let mut next = move || loop {
        let buffered = file.fill_buf()?;
        let blank = buffered.iter().take_while(|byte| is_blank(byte)).count();
        if buffered.is_empty() {
            return Ok(None);
        } else if blank > 0 {
            number += buffered[..blank].iter().filter(|byte| **byte == b'\n').count();
            file.consume(blank);
            continue;
        }
        let mut line = Vec::new();
        (&mut file).take(MAX_LINE).read_until(b'\n', &mut line)?;
        let own = number;
        number += usize::from(line.ends_with(b"\n"));
        while line.pop_if(|byte| is_blank(byte)).is_some() {}
        // Whatever comes before a run of zeros was cut short by a crash, so it is dropped.
        let start = line.iter().rposition(|byte| *byte == 0).map_or(0, |zero| zero + 1);
        return Ok(Some((own, line.split_off(start))));
    };
    std::iter::from_fn(move || next().transpose())
}
