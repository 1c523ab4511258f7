//! Atomic replacement of a file's contents.

use std::fs::Permissions;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};

/// The mode that `File::create` passes to `open`, before the umask.
const DEFAULT_MODE: u32 = 0o666;

/// Writes `contents` to a temporary file and renames it to `path`. A process that has the old file
/// open keeps it, and none reads a partial file. With no `mode`, the umask sets the permissions.
pub fn replace_file(path: &Path, contents: &[u8], mode: Option<u32>) -> Result<()> {
    write_and_rename_file(path, contents, mode)
        .with_context(|| format!("cannot write {}", path.display()))
}

fn write_and_rename_file(path: &Path, contents: &[u8], mode: Option<u32>) -> io::Result<()> {
    let mut file = tempfile::Builder::new()
        .permissions(Permissions::from_mode(mode.unwrap_or(DEFAULT_MODE)))
        .tempfile_in(path.with_file_name(""))?;
    file.write_all(contents)?;
    if let Some(mode) = mode {
        file.as_file().set_permissions(Permissions::from_mode(mode))?;
    }
    file.as_file().sync_all()?;
    file.persist(path)?;
    Ok(())
}
