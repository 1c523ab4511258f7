//! The host memory that holds GPU memory's contents. It is in one sparse memfd, so that another
//! process can map an allocation.

use std::fs::File;
use std::ops::Deref;
use std::os::fd::AsRawFd;
use std::process;
use std::sync::{Arc, LazyLock, Mutex};

use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{FallocateFlags, MemfdFlags, fallocate, memfd_create};

use crate::{CudaResult, INVALID_HANDLE, OUT_OF_MEMORY};

/// The memfd, whose name appears in `/proc/PID/maps`, and its size. Offsets are never reused.
pub static MEMORY_FILE: LazyLock<(File, Mutex<u64>)> = LazyLock::new(|| {
    let fd = memfd_create("mock-cuda-memory", MemfdFlags::CLOEXEC).expect("memfd_create failed");
    (fd.into(), Mutex::new(0))
});

/// Where any process finds an allocation. It is the start of every exported handle.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct BackingLocation {
    pub pid: u64,
    pub fd: u64,
    pub offset: u64,
    pub len: u64,
}

/// One allocation's contents.
pub struct Backing {
    mapping: MmapRaw,
    pub location: BackingLocation,
}

impl Backing {
    /// Allocates `len` bytes of zeros.
    pub fn allocate_zeroed(len: usize) -> CudaResult<Arc<Self>> {
        let (file, file_bytes) = &*MEMORY_FILE;
        let mut file_bytes = file_bytes.lock().unwrap();
        let offset = *file_bytes;
        *file_bytes += len.next_multiple_of(rustix::param::page_size()) as u64;
        file.set_len(*file_bytes).map_err(|_| OUT_OF_MEMORY)?;
        let (pid, fd) = (process::id().into(), file.as_raw_fd() as u64);
        Self::map_file(file, BackingLocation { pid, fd, offset, len: len as u64 })
    }

    /// Maps another process's allocation.
    pub fn import_allocation(location: BackingLocation) -> CudaResult<Arc<Self>> {
        let path = format!("/proc/{}/fd/{}", location.pid, location.fd);
        let file = File::options().read(true).write(true).open(path).map_err(|_| INVALID_HANDLE)?;
        Self::map_file(&file, location)
    }

    fn map_file(file: &File, location: BackingLocation) -> CudaResult<Arc<Self>> {
        let mapping =
            MmapOptions::new().offset(location.offset).len(location.len as usize).map_raw(file);
        Ok(Arc::new(Self { mapping: mapping.map_err(|_| OUT_OF_MEMORY)?, location }))
    }

    pub fn is_imported(&self) -> bool {
        self.location.pid != u64::from(process::id())
    }
}

impl Deref for Backing {
    type Target = MmapRaw;

    fn deref(&self) -> &MmapRaw {
        &self.mapping
    }
}

impl Drop for Backing {
    fn drop(&mut self) {
        if !self.is_imported() {
            let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            _ = fallocate(&MEMORY_FILE.0, flags, self.location.offset, self.location.len);
        }
    }
}
