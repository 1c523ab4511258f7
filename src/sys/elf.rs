//! Reads symbols and dependencies from an ELF file, without loading it.

use std::fs::File;
use std::io;
use std::path::Path;

use object::read::elf::{ElfFile64, ProgramHeader, Sym};
use object::{Endianness, Object, ObjectSection, ObjectSymbol, ReadCache, SymbolKind, elf};

/// An open file. It is read and not mapped, so truncating it cannot raise SIGBUS in the job.
pub struct ElfReader(ReadCache<File>);

/// The parsed headers of a 64-bit ELF file.
pub struct ElfFile<'a>(ElfFile64<'a, Endianness, &'a ReadCache<File>>);

impl ElfReader {
    /// Opens the file at `path`, and reads nothing yet.
    pub fn open_file(path: &Path) -> io::Result<Self> {
        File::open(path).map(|file| Self(ReadCache::new(file)))
    }

    /// Parses the headers. Fails if the file is not 64-bit ELF.
    pub fn parse(&self) -> io::Result<ElfFile<'_>> {
        ElfFile64::parse(&self.0).map(ElfFile).map_err(io::Error::other)
    }
}

impl ElfFile<'_> {
    /// Whether the file defines a dynamic symbol whose name starts with `prefix`.
    pub fn exports_prefix(&self, prefix: &str) -> bool {
        let mut exports = self.0.dynamic_symbols().filter(|symbol| !symbol.is_undefined());
        exports.any(|symbol| symbol.name().is_ok_and(|name| name.starts_with(prefix)))
    }

    /// Returns the link-time address of the dynamic symbol `name`, if the file defines it.
    pub fn find_export_address(&self, name: &str) -> Option<u64> {
        let mut exports = self.0.dynamic_symbols().filter(|symbol| !symbol.is_undefined());
        exports.find(|symbol| symbol.name() == Ok(name)).map(|symbol| symbol.address())
    }

    /// Unlike [`Self::exports_prefix`], ignores an indirect function that forwards to a variable.
    pub fn defines_data_with_prefix(&self, prefix: &str) -> bool {
        let mut exports = self.0.dynamic_symbols().filter(|symbol| !symbol.is_undefined());
        exports.any(|symbol| {
            symbol.kind() == SymbolKind::Data
                && symbol.name().is_ok_and(|name| name.starts_with(prefix))
        })
    }

    /// Returns the `DT_SONAME` and `DT_NEEDED` entries.
    pub fn get_linked_names(&self) -> Vec<String> {
        let Ok(table) = self.0.elf_dynamic_table() else { return Vec::new() };
        let entries =
            table.iter().filter(|entry| [elf::DT_SONAME, elf::DT_NEEDED].contains(&entry.tag));
        let names = entries.filter_map(|entry| table.string(entry).ok());
        names.map(|name| String::from_utf8_lossy(name).into()).collect()
    }

    /// Whether `.rodata` contains `text`.
    pub fn has_constant_string(&self, text: &str) -> bool {
        let rodata = self.0.section_by_name(".rodata").and_then(|section| section.data().ok());
        rodata
            .is_some_and(|bytes| bytes.windows(text.len()).any(|window| window == text.as_bytes()))
    }

    /// Finds in `.symtab` a variable of `size_bytes` bytes whose mangled name contains `name`, and
    /// returns its offset from the load address. The whole variable is inside a writable segment.
    pub fn find_variable_offset(&self, name: &str, size_bytes: u64) -> Option<u64> {
        let (endian, table) = (self.0.endian(), self.0.elf_symbol_table());
        let has_name = |symbol: &&elf::Sym64<_>| {
            let mangled_name = table.symbol_name(endian, symbol).unwrap_or_default();
            String::from_utf8_lossy(mangled_name).contains(name)
        };
        let mut variables = table.iter().filter(|symbol| {
            symbol.st_size(endian) == size_bytes && symbol.st_type() == elf::STT_OBJECT
        });
        let address = variables.find(has_name)?.st_value(endian);
        let end_address = address.checked_add(size_bytes)?;
        self.list_load_segments().find(|segment| {
            let start_address = segment.p_vaddr(endian);
            segment.p_flags(endian).contains(elf::PF_W)
                && start_address <= address
                && end_address - start_address <= segment.p_memsz(endian)
        })?;
        address.checked_sub(self.list_load_segments().next()?.p_vaddr(endian))
    }

    /// Returns up to `max_bytes` of the first segment: the headers, and usually the build id.
    pub fn get_leading_bytes(&self, max_bytes: usize) -> Option<&[u8]> {
        let (offset, size_bytes) = self.list_load_segments().next()?.file_range(self.0.endian());
        let size_bytes = size_bytes.min(max_bytes as u64);
        object::ReadRef::read_bytes_at(self.0.data(), 0, size_bytes).ok().filter(|_| offset == 0)
    }

    fn list_load_segments(&self) -> impl Iterator<Item = &elf::ProgramHeader64<Endianness>> {
        let segments = self.0.elf_program_headers().iter();
        segments.filter(|segment| segment.p_type(self.0.endian()) == elf::PT_LOAD)
    }
}
