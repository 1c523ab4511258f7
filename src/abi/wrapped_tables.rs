//! The net tables that NCCL gets while a plugin is wrapped.
//!
//! Each is a copy of the vendor's table of the same version, in which some members are replaced by
//! a function that calls the vendor's through `wrapped_calls`. A null member stays null.

use std::cell::UnsafeCell;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::os::unix::ffi::OsStringExt;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::{env, ptr};

use rustnet_bindings::nccl::*;

use super::{VoidPtr, read_arg, wrapped_calls as calls};
use crate::config::get_other_network;
use crate::wrap::{self, TransportSelection};

/// The oldest version, and so the last that NCCL looks up.
const MIN_ABI_VERSION: u32 = 6;

/// An `ncclNet_vN_t`.
///
/// # Safety
/// Every member must be a pointer that may be null, and the first must be the name.
pub unsafe trait NetTable: Copy + 'static {
    /// The N of `ncclNetPlugin_vN`.
    const VERSION: u32;

    /// Returns the storage for this version.
    fn get_mirror() -> &'static TableMirror<Self>;

    /// Returns `self`, which is the vendor's, with rustnet's functions in place of some.
    fn replace_members(self) -> Self;

    /// Returns a table whose `init` reports why the plugin cannot be wrapped.
    fn make_failing_table() -> Self;
}

/// The table that NCCL holds, and the vendor's that it follows.
pub struct TableMirror<T> {
    exported_table: UnsafeCell<T>,
    vendor_table: AtomicPtr<T>,
    has_initialized: AtomicBool,
}

// SAFETY: `exported_table` is written only by `publish_table`, one atomic word at a time.
unsafe impl<T> Sync for TableMirror<T> {}

impl<T: NetTable> TableMirror<T> {
    const fn new() -> Self {
        Self {
            // SAFETY: every member may be null.
            exported_table: UnsafeCell::new(unsafe { std::mem::zeroed() }),
            vendor_table: AtomicPtr::new(ptr::null_mut()),
            has_initialized: AtomicBool::new(false),
        }
    }

    /// A pointer, because the vendor's `init` may overwrite the table. NVIDIA's plugin has only
    /// `name` and `init` until then.
    #[inline(always)]
    fn get_vendor_table(&self) -> *const T {
        self.vendor_table.load(Acquire)
    }

    /// Copies the vendor's table, and returns the vendor's name for its network.
    ///
    /// # Safety
    /// `vendor_table` must have been set.
    unsafe fn refresh_table(&self) -> String {
        // SAFETY: the vendor's library is never unloaded, and its name is null or a C string.
        unsafe {
            let vendor_name = self.get_vendor_table().cast::<*const c_char>().read();
            let is_rustnet_required =
                env::var_os("NCCL_NET").is_some() && get_other_network().is_none();
            let name = if is_rustnet_required { c"rustnet".as_ptr() } else { vendor_name };
            self.publish_table(self.get_vendor_table().read().replace_members(), name);
            calls::read_name(vendor_name)
        }
    }

    /// Writes only the members that differ, since NCCL's other threads may be reading them.
    fn publish_table(&self, mut table: T, name: *const c_char) {
        let new_members = (&raw mut table).cast::<VoidPtr>();
        // SAFETY: both tables are arrays of pointers, which start with the name.
        unsafe {
            new_members.write(name.cast_mut().cast());
            for index in 0..size_of::<T>() / size_of::<VoidPtr>() {
                let member =
                    AtomicPtr::from_ptr(self.exported_table.get().cast::<VoidPtr>().add(index));
                if member.load(Relaxed) != *new_members.add(index) {
                    member.store(*new_members.add(index), Release);
                }
            }
        }
    }

    /// # Safety
    /// `logger` must stay callable, and `vendor_table` must have been set.
    unsafe fn run_init(
        &self,
        logger: ncclDebugLogger_t,
        comm_id: Option<u64>,
        forward_init: impl FnOnce() -> ncclResult_t,
    ) -> ncclResult_t {
        // Before v11 a plugin gets one `init` for each time that it is loaded, which here is once.
        let forward_init_once = || match comm_id.is_none() && self.has_initialized.load(Acquire) {
            true => ncclSuccess,
            false => forward_init(),
        };
        // SAFETY: guaranteed by the caller.
        let status = unsafe {
            calls::init(T::VERSION, logger, comm_id, forward_init_once, || self.refresh_table())
        };
        self.has_initialized.fetch_or(status == ncclSuccess, Release);
        status
    }
}

/// Returns what `dlsym` gives NCCL for the net table `symbol_name`: `native_table` unless a plugin
/// is wrapped, and null if that has no table of this version.
pub fn find_net_table<T: NetTable>(symbol_name: &str, native_table: &'static T) -> *const c_void {
    let table_mirror = T::get_mirror();
    match wrap::select_transport(T::VERSION) {
        TransportSelection::Native => return ptr::from_ref(native_table).cast(),
        TransportSelection::Failed(_) => {
            // From 2.28.7 NCCL calls `init`, which logs the error, only if the name matches.
            let name = env::var_os("NCCL_NET").and_then(|name| CString::new(name.into_vec()).ok());
            let name: &CStr = name.map_or(c"rustnet", |name| Box::leak(name.into()));
            table_mirror.publish_table(T::make_failing_table(), name.as_ptr());
        }
        TransportSelection::Wrapped(plugin) => {
            let Some(vendor_table) = plugin.library.find_symbol(symbol_name) else {
                if T::VERSION == MIN_ABI_VERSION {
                    plugin.handle_last_table_missing();
                }
                return ptr::null();
            };
            table_mirror.vendor_table.store(vendor_table.as_ptr().cast(), Release);
            // SAFETY: the symbol's name states its layout.
            plugin.handle_table_found(&unsafe { table_mirror.refresh_table() });
        }
    }
    table_mirror.exported_table.get().cast()
}

/// Calls the member of the vendor's table as it is now.
macro_rules! forward_call {
    ($member:ident($($argument:expr),* $(,)?)) => {
        match (*MIRROR.get_vendor_table()).$member {
            Some(function) => function($($argument),*),
            None => ncclInternalError,
        }
    };
}

/// Implements [`NetTable`] for one version. Each optional line names the parameters that not every
/// version has.
///
/// SAFETY, for each function: NCCL reaches it only through `find_net_table`, which has set the
/// vendor's table, and its arguments are passed on as they came.
macro_rules! define_wrapped_table {
    (
        $module:ident: $version:literal, $table:ident, $properties:ident;
        sizes: $mr_size:ty, $message_size:ty;
        $(device_handle: $device_handle:ident;)?
        $(vdevice_props: $vdevice_props:ident;)?
        $(profiler: $profiler:ident;)?
        $(connect_config: $connect_config:ident;)?
        $(context: $context:ident, $comm_id:ident, $finalize:ident;)?
    ) => {
        #[allow(clippy::too_many_arguments, unsafe_op_in_unsafe_fn)]
        mod $module {
            use super::*;

            static MIRROR: TableMirror<$table> = TableMirror::new();

            // SAFETY: `include/nccl_net.h` declares the name, and then only functions.
            unsafe impl NetTable for $table {
                const VERSION: u32 = $version;

                fn get_mirror() -> &'static TableMirror<Self> {
                    &MIRROR
                }

                fn replace_members(self) -> Self {
                    Self {
                        init: Some(init),
                        devices: self.devices.and(Some(get_device_count)),
                        getProperties: self.getProperties.and(Some(get_properties)),
                        listen: self.listen.and(Some(listen)),
                        connect: self.connect.and(Some(connect)),
                        accept: self.accept.and(Some(accept)),
                        regMr: self.regMr.and(Some(reg_mr)),
                        regMrDmaBuf: self.regMrDmaBuf.and(Some(reg_mr_dmabuf)),
                        deregMr: self.deregMr.and(Some(dereg_mr)),
                        isend: self.isend.and(Some(isend)),
                        irecv: self.irecv.and(Some(irecv)),
                        test: self.test.and(Some(test)),
                        closeSend: self.closeSend.and(Some(close_send)),
                        closeRecv: self.closeRecv.and(Some(close_recv)),
                        closeListen: self.closeListen.and(Some(close_listen)),
                        $(makeVDevice: self.makeVDevice.and(Some(
                            make_vdevice as unsafe extern "C" fn(_, *mut $vdevice_props) -> _
                        )),)?
                        ..self
                    }
                }

                fn make_failing_table() -> Self {
                    // NCCL 2.28.3 to 2.29.3 call `finalize` after a failed `init`.
                    Self { init: Some(init), $($finalize: Some(finalize_failed_init),)? ..Self::default() }
                }
            }

            unsafe extern "C" fn init(
                $($context: *mut VoidPtr, $comm_id: u64, config: *mut ncclNetCommConfig_v11_t,)?
                logger: ncclDebugLogger_t,
                $($profiler: VoidPtr,)?
            ) -> ncclResult_t {
                MIRROR.run_init(logger, None$(.or(Some($comm_id)))?, || {
                    forward_call!(init($($context, $comm_id, config,)? logger, $($profiler)?))
                })
            }

            unsafe extern "C" fn get_device_count(device_count: *mut c_int) -> ncclResult_t {
                calls::get_device_count(device_count, || forward_call!(devices(device_count)))
            }

            unsafe extern "C" fn get_properties(device: c_int, properties: *mut $properties) -> ncclResult_t {
                calls::get_properties(device, || forward_call!(getProperties(device, properties)), || (*properties).name)
            }

            $(unsafe extern "C" fn make_vdevice(device: *mut c_int, vdevice_props: *mut $vdevice_props) -> ncclResult_t {
                let get_members = || read_arg(vdevice_props).map(|properties| (properties.ndevs, properties.devs));
                calls::make_vdevice(device, get_members, || forward_call!(makeVDevice(device, vdevice_props)))
            })?

            unsafe extern "C" fn listen(
                $($context: VoidPtr,)? device: c_int, handle: VoidPtr, listener: *mut VoidPtr,
            ) -> ncclResult_t {
                calls::listen(device, listener, || forward_call!(listen($($context,)? device, handle, listener)))
            }

            unsafe extern "C" fn connect(
                $($context: VoidPtr,)?
                device: c_int,
                $($connect_config: *mut ncclNetCommConfig_v10_t,)?
                handle: VoidPtr,
                comm: *mut VoidPtr,
                $($device_handle: *mut VoidPtr,)?
            ) -> ncclResult_t {
                calls::connect(device, handle, comm, || {
                    forward_call!(connect($($context,)? device, $($connect_config,)? handle, comm, $($device_handle)?))
                })
            }

            unsafe extern "C" fn accept(
                listener: VoidPtr, comm: *mut VoidPtr, $($device_handle: *mut VoidPtr,)?
            ) -> ncclResult_t {
                calls::accept(listener, comm, || forward_call!(accept(listener, comm, $($device_handle)?)))
            }

            unsafe extern "C" fn reg_mr(
                comm: VoidPtr, address: VoidPtr, size_bytes: $mr_size, memory_type: c_int,
                mr_handle: *mut VoidPtr,
            ) -> ncclResult_t {
                calls::reg_mr(comm, address, size_bytes, memory_type, mr_handle, || {
                    forward_call!(regMr(comm, address, size_bytes, memory_type, mr_handle))
                })
            }

            unsafe extern "C" fn reg_mr_dmabuf(
                comm: VoidPtr, address: VoidPtr, size_bytes: usize, memory_type: c_int, offset: u64,
                dmabuf_fd: c_int, mr_handle: *mut VoidPtr,
            ) -> ncclResult_t {
                calls::reg_mr(comm, address, size_bytes, memory_type, mr_handle, || {
                    forward_call!(regMrDmaBuf(comm, address, size_bytes, memory_type, offset, dmabuf_fd, mr_handle))
                })
            }

            unsafe extern "C" fn dereg_mr(comm: VoidPtr, mr_handle: VoidPtr) -> ncclResult_t {
                calls::dereg_mr(comm, mr_handle, || forward_call!(deregMr(comm, mr_handle)))
            }

            unsafe extern "C" fn isend(
                comm: VoidPtr, address: VoidPtr, size_bytes: $message_size, tag: c_int,
                mr_handle: VoidPtr, $($profiler: VoidPtr,)? request: *mut VoidPtr,
            ) -> ncclResult_t {
                calls::isend(comm, address, size_bytes, tag, mr_handle, request, || {
                    forward_call!(isend(comm, address, size_bytes, tag, mr_handle, $($profiler,)? request))
                })
            }

            unsafe extern "C" fn irecv(
                comm: VoidPtr, buffer_count: c_int, addresses: *mut VoidPtr,
                sizes: *mut $message_size, tags: *mut c_int, mr_handles: *mut VoidPtr,
                $($profiler: *mut VoidPtr,)? request: *mut VoidPtr,
            ) -> ncclResult_t {
                calls::irecv(comm, buffer_count, addresses, sizes, mr_handles, request, || {
                    forward_call!(irecv(comm, buffer_count, addresses, sizes, tags, mr_handles, $($profiler,)? request))
                })
            }

            unsafe extern "C" fn test(request: VoidPtr, done_flag: *mut c_int, sizes: *mut c_int) -> ncclResult_t {
                calls::test(request, done_flag, sizes, || forward_call!(test(request, done_flag, sizes)))
            }

            unsafe extern "C" fn close_send(comm: VoidPtr) -> ncclResult_t {
                calls::close_comm(comm, || forward_call!(closeSend(comm)))
            }

            unsafe extern "C" fn close_recv(comm: VoidPtr) -> ncclResult_t {
                calls::close_comm(comm, || forward_call!(closeRecv(comm)))
            }

            unsafe extern "C" fn close_listen(listener: VoidPtr) -> ncclResult_t {
                calls::close_listener(listener, || forward_call!(closeListen(listener)))
            }
        }
    };
}

extern "C" fn finalize_failed_init(_context: VoidPtr) -> ncclResult_t {
    ncclSuccess
}

define_wrapped_table! {
    v6: 6, ncclNet_v6_t, ncclNetProperties_v6_t;
    sizes: c_int, c_int;
}
define_wrapped_table! {
    v7: 7, ncclNet_v7_t, ncclNetProperties_v7_t;
    sizes: c_int, c_int;
    device_handle: device_handle;
}
define_wrapped_table! {
    v8: 8, ncclNet_v8_t, ncclNetProperties_v8_t;
    sizes: usize, c_int;
    device_handle: device_handle;
}
define_wrapped_table! {
    v9: 9, ncclNet_v9_t, ncclNetProperties_v9_t;
    sizes: usize, usize;
    device_handle: device_handle;
    vdevice_props: ncclNetVDeviceProps_v9_t;
}
define_wrapped_table! {
    v10: 10, ncclNet_v10_t, ncclNetProperties_v10_t;
    sizes: usize, usize;
    device_handle: device_handle;
    vdevice_props: ncclNetVDeviceProps_v10_t;
    profiler: profiler_argument;
    connect_config: config;
}
define_wrapped_table! {
    v11: 11, ncclNet_v11_t, ncclNetProperties_v11_t;
    sizes: usize, usize;
    device_handle: device_handle;
    vdevice_props: ncclNetVDeviceProps_v11_t;
    profiler: profiler_argument;
    context: context, comm_id, finalize;
}
define_wrapped_table! {
    v12: 12, ncclNet_v12_t, ncclNetProperties_v12_t;
    sizes: usize, usize;
    device_handle: device_handle;
    vdevice_props: ncclNetVDeviceProps_v12_t;
    profiler: profiler_argument;
    context: context, comm_id, finalize;
}
