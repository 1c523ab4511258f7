//! A context's `cmd_fd`, and the pages that a provider maps from it. Each mapping keeps it open.

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::fd::{AsRawFd, RawFd};
use std::path::Path;
use std::{io, ptr};

use rustix::io::Errno;

use super::{Handle, Nic};

/// mlx5 maps a page for every two QPs, until it has 16 dedicated and 4 shared doorbells.
const QPS_PER_PAGE: usize = 2;
const MAX_QP_PAGES: usize = 10;
const INTEL_VENDOR_ID: u32 = 0x8086;

struct Page {
    address: usize,
    offset: u64,
}

impl Drop for Page {
    fn drop(&mut self) {
        // SAFETY: `map_page` mapped it, and nothing refers to it.
        unsafe {
            libc::munmap(ptr::without_provenance_mut(self.address), rustix::param::page_size())
        };
    }
}

pub struct CommandFile {
    file: File,
    qp_count: usize,
    /// Keyed by the object whose destruction unmaps the pages.
    mappings: HashMap<Handle, Vec<Page>>,
    /// The kernel reuses the offsets of destroyed objects, so these are allocated first.
    free_offsets: Vec<u64>,
    next_offset: u64,
}

impl CommandFile {
    /// Opens `infiniband/uverbsN` under `directory`, and maps the context's first page.
    pub fn open_file(directory: &Path, hca_index: usize, context: Handle) -> Result<Self, Errno> {
        let directory = directory.join("infiniband");
        fs::create_dir_all(&directory).map_err(to_errno)?;
        let path = directory.join(format!("uverbs{hca_index}"));
        let file = File::options().read(true).append(true).create(true).open(path);
        let (mappings, free_offsets, next_offset) = Default::default();
        let mut command_file = Self {
            file: file.map_err(to_errno)?,
            qp_count: 0,
            mappings,
            free_offsets,
            next_offset,
        };
        command_file.map_page(context)?;
        Ok(command_file)
    }

    pub fn descriptor(&self) -> RawFd {
        self.file.as_raw_fd()
    }

    fn map_page(&mut self, owner_handle: Handle) -> Result<(), Errno> {
        let page_bytes = rustix::param::page_size();
        let offset = self.free_offsets.pop().unwrap_or_else(|| {
            // The gap keeps the kernel from merging adjacent mappings.
            self.next_offset += 2 * page_bytes as u64;
            self.next_offset
        });
        let (protection, descriptor) = (libc::PROT_WRITE, self.descriptor());
        // SAFETY: the kernel chooses an unused address, and the page is never accessed.
        let address = unsafe {
            libc::mmap(
                ptr::null_mut(),
                page_bytes,
                protection,
                libc::MAP_SHARED,
                descriptor,
                offset as _,
            )
        };
        if address == libc::MAP_FAILED {
            return Err(to_errno(io::Error::last_os_error()));
        }
        self.mappings
            .entry(owner_handle)
            .or_default()
            .push(Page { address: address.addr(), offset });
        Ok(())
    }

    fn unmap_pages(&mut self, owner_handle: Handle) {
        let pages = self.mappings.remove(&owner_handle).unwrap_or_default();
        self.free_offsets.extend(pages.iter().map(|page| page.offset));
    }
}

fn to_errno(error: io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::IO)
}

impl Nic {
    fn get_command_file(&mut self, context: Handle) -> &mut CommandFile {
        &mut self.contexts.get_mut(&context).expect("a context outlives its queues").command_file
    }

    pub(super) fn map_queue(&mut self, context: Handle, queue_handle: Handle) -> Result<(), Errno> {
        if self.get_device(context)?.maps_each_queue {
            self.get_command_file(context).map_page(queue_handle)?;
        }
        Ok(())
    }

    pub(super) fn map_qp_doorbell(&mut self, context: Handle) -> Result<(), Errno> {
        let command_file = self.get_command_file(context);
        let qp_index = command_file.qp_count;
        command_file.qp_count += 1;
        if qp_index.is_multiple_of(QPS_PER_PAGE) && qp_index / QPS_PER_PAGE < MAX_QP_PAGES {
            command_file.map_page(context)?;
        }
        Ok(())
    }

    /// irdma maps a QP's push pages in `ibv_modify_qp`.
    pub(super) fn map_push_page(
        &mut self,
        context: Handle,
        qp_handle: Handle,
    ) -> Result<(), Errno> {
        if self.get_device(context)?.vendor_id == INTEL_VENDOR_ID {
            self.get_command_file(context).map_page(qp_handle)?;
        }
        Ok(())
    }

    pub(super) fn unmap_queue(&mut self, context: Handle, queue_handle: Handle) {
        self.get_command_file(context).unmap_pages(queue_handle);
    }
}
