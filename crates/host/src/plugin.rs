//! Loading a plugin's function table, and calling its `init` and `finalize`.

use std::ffi::{CStr, c_char, c_void};
use std::ops::RangeInclusive;
use std::path::Path;
use std::ptr::{self, null_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use rustnet_bindings::nccl;

use crate::{Result, log::LOGGER};

/// The versions of `ncclNet_t` that this crate can call.
pub const ABI_VERSIONS: RangeInclusive<u32> = 6..=12;
const NCCL_TRAFFIC_CLASS_UNDEF: i32 = -1;

#[derive(Clone, Copy)]
pub(crate) enum NetTable {
    V6(nccl::ncclNet_v6_t),
    V7(nccl::ncclNet_v7_t),
    V8(nccl::ncclNet_v8_t),
    V9(nccl::ncclNet_v9_t),
    V10(nccl::ncclNet_v10_t),
    V11(nccl::ncclNet_v11_t),
    V12(nccl::ncclNet_v12_t),
}

// SAFETY: a table holds only functions and a constant string, and NCCL shares it between threads.
unsafe impl Send for NetTable {}
// SAFETY: as above.
unsafe impl Sync for NetTable {}

/// Calls one of a table's functions, with the arguments that its version takes.
macro_rules! call_plugin {
    ($plugin:expr, $function:ident($($argument:expr),*)) => {
        call_plugin!($plugin, $function { V6 | V7 | V8 | V9 | V10 | V11 | V12 => ($($argument),*), })
    };
    ($plugin:expr, $function:ident { $($($version:ident)|+ => $arguments:tt,)+ }) => {{
        let status = match &$plugin.table {
            $($($crate::plugin::NetTable::$version(table) => match table.$function {
                // SAFETY: the caller of `from_table` guarantees the table. Each use of this macro passes
                // the plugin's own values, a `Buffer`, or locals that outlive the call.
                Some(function) => Some(unsafe { function $arguments }),
                None => None,
            },)+)+
            #[allow(unreachable_patterns)]
            _ => None,
        };
        match status {
            Some(status) => $crate::error::check_result(stringify!($function), status),
            None => Err($crate::Error::new_unsupported(stringify!($function))),
        }
    }};
}
pub(crate) use call_plugin;

/// Why [`Plugin::load_library`] failed. Each variant starts with the name of the library.
#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    /// `dlopen` failed.
    #[error("cannot load {0}")]
    Open(String, #[source] libloading::Error),
    /// The library exports no table of these versions.
    #[error("{0} has no net plugin table of version {1:?}")]
    NoTable(String, RangeInclusive<u32>),
}

/// One version's table. The library is closed when the last clone and [`NetContext`] are dropped.
#[derive(Clone)]
pub struct Plugin {
    pub(crate) table: NetTable,
    table_address: usize,
    version: u32,
    library: Option<Arc<Library>>,
}

impl Plugin {
    /// Opens a library by name or path, and takes the table of `version`, or else its newest.
    /// The library is trusted, as any plugin is by NCCL.
    pub fn load_library(
        library: impl AsRef<Path>,
        version: Option<u32>,
    ) -> std::result::Result<Self, LoadError> {
        let path = library.as_ref();
        let name = path.display().to_string();
        // SAFETY: the caller named this library as a plugin to run.
        let library = unsafe { Library::open(Some(path), RTLD_NOW | RTLD_LOCAL) }
            .map_err(|error| LoadError::Open(name.clone(), error))?;
        let requested_versions = version.map_or(ABI_VERSIONS, |version| version..=version);
        let plugin = requested_versions.clone().rev().find_map(|version| {
            // SAFETY: the symbol's name states its layout, and the library is kept open below.
            unsafe {
                let table = library.get::<*const c_void>(format!("ncclNetPlugin_v{version}"));
                Self::from_table(Some(*table.ok()?).filter(|table| !table.is_null())?, version)
            }
        });
        let plugin = plugin.ok_or(LoadError::NoTable(name, requested_versions))?;
        Ok(Self { library: Some(Arc::new(library)), ..plugin })
    }

    /// Looks up another symbol of the library that [`Plugin::load_library`] opened.
    ///
    /// # Safety
    /// `T` is the symbol's type, and the value is not used after the library is closed.
    pub unsafe fn find_symbol<T: Copy>(&self, name: &str) -> Option<T> {
        // SAFETY: the caller guarantees `T`.
        unsafe { self.library.as_ref()?.get::<T>(name).ok().map(|symbol| *symbol) }
    }

    /// Takes the table at an address. Returns `None` for a version outside [`ABI_VERSIONS`].
    ///
    /// # Safety
    /// `table` has that version's layout, and its library stays loaded.
    pub unsafe fn from_table(table: *const c_void, version: u32) -> Option<Self> {
        let table_address = table.expose_provenance();
        // SAFETY: the caller guarantees the layout.
        let table = unsafe {
            match version {
                6 => NetTable::V6(*table.cast()),
                7 => NetTable::V7(*table.cast()),
                8 => NetTable::V8(*table.cast()),
                9 => NetTable::V9(*table.cast()),
                10 => NetTable::V10(*table.cast()),
                11 => NetTable::V11(*table.cast()),
                12 => NetTable::V12(*table.cast()),
                _ => return None,
            }
        };
        Some(Self { table, table_address, version, library: None })
    }

    /// A plugin's `init` may overwrite its table, as NVIDIA's does.
    fn reread_table(&self) -> Self {
        // SAFETY: as for the call of `from_table` that made `self`.
        let plugin = unsafe { Self::from_table(to_pointer(self.table_address), self.version) };
        Self { table: plugin.map_or(self.table, |plugin| plugin.table), ..self.clone() }
    }

    /// The table's ABI version.
    pub fn version(&self) -> u32 {
        self.version
    }

    /// The name that NCCL compares with `NCCL_NET`.
    pub fn name(&self) -> String {
        use {NetTable::*, nccl::*};
        let (V6(ncclNet_v6_t { name, .. })
        | V7(ncclNet_v7_t { name, .. })
        | V8(ncclNet_v8_t { name, .. })
        | V9(ncclNet_v9_t { name, .. })
        | V10(ncclNet_v10_t { name, .. })
        | V11(ncclNet_v11_t { name, .. })
        | V12(ncclNet_v12_t { name, .. })) = self.table;
        // SAFETY: a table's name is a constant string.
        unsafe { read_c_string(name) }.unwrap_or_default()
    }

    /// Calls `init` for a new communicator, with no traffic class.
    pub fn init(&self) -> Result<NetContext> {
        self.init_with_traffic_class(NCCL_TRAFFIC_CLASS_UNDEF)
    }

    /// Calls `init` for a new communicator. Versions before 10 cannot pass `traffic_class`.
    pub fn init_with_traffic_class(&self, traffic_class: i32) -> Result<NetContext> {
        static COMM_ID_COUNTER: AtomicU64 = AtomicU64::new(1);
        let comm_id = COMM_ID_COUNTER.fetch_add(1, Ordering::Relaxed);
        let mut config = nccl::ncclNetCommConfig_v12_t { trafficClass: traffic_class };
        let mut context = null_mut();
        call_plugin!(self.reread_table(), init {
            V6 | V7 | V8 | V9 => (LOGGER),
            V10 => (LOGGER, null_mut()),
            V11 | V12 => (&mut context, comm_id, &mut config, LOGGER, null_mut()),
        })?;
        Ok(NetContext {
            plugin: self.reread_table(),
            context: context.expose_provenance(),
            traffic_class,
        })
    }

    /// Returns a null context, without calling `init`. NCCL 2.22 uses a reloaded plugin like this,
    /// and 2.28 finalizes one whose `init` failed.
    pub fn without_init(&self) -> NetContext {
        NetContext {
            plugin: self.reread_table(),
            context: 0,
            traffic_class: NCCL_TRAFFIC_CLASS_UNDEF,
        }
    }
}

/// A plugin, initialized for one communicator.
#[derive(Clone)]
pub struct NetContext {
    pub(crate) plugin: Plugin,
    pub(crate) context: usize,
    pub(crate) traffic_class: i32,
}

impl NetContext {
    /// The table that this context calls.
    pub fn plugin(&self) -> &Plugin {
        &self.plugin
    }

    /// Calls `finalize`, or does nothing before version 11.
    pub fn finalize(&self) -> Result<()> {
        if self.plugin.version < 11 {
            return Ok(());
        }
        call_plugin!(self.plugin, finalize { V11 | V12 => (to_pointer(self.context)), })
    }
}

pub(crate) fn to_pointer(address: usize) -> *mut c_void {
    ptr::with_exposed_provenance_mut(address)
}

/// # Safety
/// `text` is null or a terminated string.
pub(crate) unsafe fn read_c_string(text: *const c_char) -> Option<String> {
    if text.is_null() {
        return None;
    }
    // SAFETY: the caller guarantees the terminator.
    Some(unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned())
}
