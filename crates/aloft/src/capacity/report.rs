//! Printing and saving reports.

use std::path::Path;

use aloft_capacity::tables::Table;
use anyhow::{Context, Result};

use crate::output;

pub fn text(Table { header, rows }: Table) -> String {
    output::table(header, 1, rows)
}

/// Before a long run, so that its result is not lost for want of a folder.
pub fn check_writable(path: &Path) -> Result<()> {
    let (existed, cannot) = (path.exists(), || format!("cannot write {}", path.display()));
    std::fs::File::options().create(true).append(true).open(path).with_context(cannot)?;
    if existed { Ok(()) } else { std::fs::remove_file(path).with_context(cannot) }
}

pub fn write(path: &Path, text: &str) -> Result<()> {
    std::fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
}
