//! Byte-range locks of an open file description (`F_OFD_*`).
//!
//! Classic POSIX locks are unsuitable: a process loses them when any of its threads closes any
//! descriptor of the same file.

use std::ffi::c_int;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;

/// Takes a shared lock on the bytes in `range`, without blocking.
pub fn lock_shared(file: &File, range: Range<i64>) -> io::Result<()> {
    run_lock_command(file, libc::F_OFD_SETLK, libc::F_RDLCK, range).map(drop)
}

/// Releases this file description's locks on the bytes in `range`.
pub fn unlock_range(file: &File, range: Range<i64>) -> io::Result<()> {
    run_lock_command(file, libc::F_OFD_SETLK, libc::F_UNLCK, range).map(drop)
}

/// Whether another file description holds a lock on any byte in `range`.
pub fn is_locked_by_other(file: &File, range: Range<i64>) -> io::Result<bool> {
    // To the kernel, a length of zero means the rest of the file.
    if range.is_empty() {
        return Ok(false);
    }
    let conflict = run_lock_command(file, libc::F_OFD_GETLK, libc::F_WRLCK, range)?;
    Ok(c_int::from(conflict.l_type) != libc::F_UNLCK)
}

fn run_lock_command(
    file: &File,
    command: c_int,
    lock_type: c_int,
    range: Range<i64>,
) -> io::Result<libc::flock> {
    let mut lock = libc::flock {
        l_type: lock_type as _,
        l_whence: libc::SEEK_SET as _,
        l_start: range.start,
        l_len: range.end - range.start,
        l_pid: 0,
    };
    // SAFETY: both commands take a pointer to one `flock`.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(lock),
    }
}
