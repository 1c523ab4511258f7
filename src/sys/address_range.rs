//! Ranges of addresses, in host or GPU memory.

use std::fmt;

/// A range of addresses. Holding one grants no access to the memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct AddressRange {
    start: usize,
    len: usize,
}

impl AddressRange {
    /// Returns `None` if the range, rounded up to a page, would wrap around the address space.
    pub fn new(start_address: usize, len: usize) -> Option<Self> {
        (start_address.checked_add(len)? <= isize::MAX as usize)
            .then_some(Self { start: start_address, len })
    }

    /// The first address.
    pub fn start(self) -> usize {
        self.start
    }

    /// The address after the last byte.
    pub fn end(self) -> usize {
        self.start + self.len
    }

    /// The length in bytes.
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether the length is 0.
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// Whether `other` lies entirely inside this range.
    pub fn contains(self, other: Self) -> bool {
        self.start <= other.start && other.end() <= self.end()
    }

    /// Returns `len` bytes from `offset`, truncated at the end of this range.
    #[must_use]
    pub fn get_subrange(self, offset: usize, len: usize) -> Self {
        let offset = offset.min(self.len);
        Self { start: self.start + offset, len: len.min(self.len - offset) }
    }

    /// Returns the part from `offset` to the end.
    #[must_use]
    pub fn skip_bytes(self, offset: usize) -> Self {
        self.get_subrange(offset, usize::MAX)
    }

    pub(super) fn as_mut_ptr(self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.start)
    }

    /// Returns the range extended to page boundaries. The page size is read at run time, since it
    /// varies between Arm hosts.
    #[must_use]
    pub fn align_to_pages(self) -> Self {
        let page_bytes = rustix::param::page_size();
        let start_address = self.start - self.start % page_bytes;
        Self { start: start_address, len: self.end().next_multiple_of(page_bytes) - start_address }
    }
}

impl fmt::Display for AddressRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes at {:#x}", self.len, self.start)
    }
}
