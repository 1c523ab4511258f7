//! NCCL's application API (`nccl.h`), loaded with `dlopen`.

use std::error::Error;
use std::ffi::{CStr, c_char, c_int};
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, bail};
use cudarc::driver::sys::CUstream;
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use super::device_buffer::DeviceBuffer;
use crate::compat::NcclVersion;
use crate::tuner::{Collective, forced_config};

const NCCL_SUCCESS: c_int = 0;
const NCCL_UINT32: c_int = DataType::Uint32 as c_int;
const NCCL_UNIQUE_ID_BYTES: usize = 128;
const ROOT_RANK: c_int = 0;

/// `ncclUniqueId`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct UniqueId([u8; NCCL_UNIQUE_ID_BYTES]);

/// The values of `ncclRedOp_t` in use.
#[derive(Clone, Copy)]
#[repr(C)]
pub enum ReduceOp {
    /// `ncclSum`.
    Sum = 0,
    /// `ncclMax`.
    Max = 2,
}

/// The values of `ncclDataType_t` in use.
#[derive(Clone, Copy)]
pub enum DataType {
    /// `ncclUint32`.
    Uint32 = 3,
    /// `ncclFloat16`.
    Float16 = 6,
    /// `ncclFloat32`.
    Float32 = 7,
    /// `ncclBfloat16`.
    Bfloat16 = 9,
}

impl DataType {
    fn count_elements(self, word_count: usize) -> usize {
        match self {
            Self::Uint32 | Self::Float32 => word_count,
            Self::Float16 | Self::Bfloat16 => 2 * word_count,
        }
    }
}

/// The communication pattern of a [`CollectiveOp`].
#[derive(Clone, Copy)]
pub enum OperationKind {
    /// One call of NCCL's function for the collective.
    Collective(Collective),
    /// Each rank exchanges an equal chunk with every rank, in one group of sends and receives.
    AllToAll,
    /// Each rank sends its buffer to the next rank, and receives from the previous one.
    SendRecv,
}

/// One collective on the words of a rank's GPU buffer. Rank 0 is the root.
#[derive(Clone, Copy)]
pub struct CollectiveOp {
    /// The communication pattern.
    pub kind: OperationKind,
    /// Ignored if `kind` does not reduce.
    pub reduction: ReduceOp,
    /// The type of the elements in the words. Ignored if `kind` is not a collective.
    pub data_type: DataType,
    /// The index of the first word of the send buffer.
    pub input_offset: usize,
    /// The index of the first word of the receive buffer.
    pub output_offset: usize,
    /// The length of the larger of the two buffers.
    pub word_count: usize,
}

/// Loads a trusted library, which is never unloaded.
fn open_library(path: &Path) -> Result<&'static Library> {
    // SAFETY: the user named this library as one to run.
    match unsafe { Library::open(Some(path), RTLD_NOW | RTLD_LOCAL) } {
        Ok(library) => Ok(Box::leak(library.into())),
        Err(error) => bail!("cannot load {}", error.source().unwrap_or(&error)),
    }
}

/// Loads a `librustnet.so`, and returns the function that forces its tuner's configuration.
pub fn open_tuner(path: &Path) -> Result<forced_config::SetConfigFn> {
    // SAFETY: the symbol's name includes the revision of its type.
    unsafe { Function::resolve_symbol(open_library(path)?, forced_config::SYMBOL) }
        .get_pointer()
        .with_context(|| path.display().to_string())
}

/// A loaded `libnccl.so.2`.
#[derive(Clone, Copy)]
pub struct NcclLibrary(&'static Functions);

// The signatures in nccl.h. Device addresses and `ncclComm_t` are passed as `usize`.
type GetVersionFn = unsafe extern "C" fn(version: *mut c_int) -> c_int;
type GetLastErrorFn = unsafe extern "C" fn(comm: usize) -> *const c_char;
type GetUniqueIdFn = unsafe extern "C" fn(id: *mut UniqueId) -> c_int;
type CommInitRankFn =
    unsafe extern "C" fn(comm: *mut usize, rank_count: c_int, id: UniqueId, rank: c_int) -> c_int;
type BroadcastFn =
    unsafe extern "C" fn(usize, usize, usize, c_int, c_int, usize, CUstream) -> c_int;
type ReduceFn =
    unsafe extern "C" fn(usize, usize, usize, c_int, ReduceOp, c_int, usize, CUstream) -> c_int;
type AllGatherFn = unsafe extern "C" fn(usize, usize, usize, c_int, usize, CUstream) -> c_int;
type AllReduceFn =
    unsafe extern "C" fn(usize, usize, usize, c_int, ReduceOp, usize, CUstream) -> c_int;
type ReduceScatterFn = AllReduceFn;
type SendOrRecvFn = unsafe extern "C" fn(usize, usize, c_int, c_int, usize, CUstream) -> c_int;
type GroupFn = unsafe extern "C" fn() -> c_int;

/// A function of a loaded library. A missing one is an error only when it is called.
#[derive(Clone, Copy)]
struct Function<F> {
    name: &'static str,
    pointer: Option<F>,
}

impl<F: Copy> Function<F> {
    /// # Safety
    /// `F` must be the type of the function `name`.
    unsafe fn resolve_symbol(library: &'static Library, name: &'static str) -> Self {
        // SAFETY: the caller guarantees `F`.
        Self { name, pointer: unsafe { library.get::<F>(name) }.ok().map(|symbol| *symbol) }
    }

    fn get_pointer(self) -> Result<F> {
        self.pointer.with_context(|| format!("the library has no symbol {}", self.name))
    }
}

/// Resolved once, so that a timed launch makes no `dlsym` call.
struct Functions {
    get_version: Function<GetVersionFn>,
    get_last_error: Function<GetLastErrorFn>,
    get_unique_id: Function<GetUniqueIdFn>,
    comm_init_rank: Function<CommInitRankFn>,
    broadcast: Function<BroadcastFn>,
    reduce: Function<ReduceFn>,
    all_gather: Function<AllGatherFn>,
    reduce_scatter: Function<ReduceScatterFn>,
    all_reduce: Function<AllReduceFn>,
    send: Function<SendOrRecvFn>,
    recv: Function<SendOrRecvFn>,
    group_start: Function<GroupFn>,
    group_end: Function<GroupFn>,
}

impl NcclLibrary {
    /// Loads the library at `path`, which is never unloaded.
    pub fn load_library(path: &Path) -> Result<Self> {
        let library = open_library(path)?;
        // SAFETY: each field has the type that nccl.h declares for its function.
        let functions = unsafe {
            Functions {
                get_version: Function::resolve_symbol(library, "ncclGetVersion"),
                get_last_error: Function::resolve_symbol(library, "ncclGetLastError"),
                get_unique_id: Function::resolve_symbol(library, "ncclGetUniqueId"),
                comm_init_rank: Function::resolve_symbol(library, "ncclCommInitRank"),
                broadcast: Function::resolve_symbol(library, "ncclBroadcast"),
                reduce: Function::resolve_symbol(library, "ncclReduce"),
                all_gather: Function::resolve_symbol(library, "ncclAllGather"),
                reduce_scatter: Function::resolve_symbol(library, "ncclReduceScatter"),
                all_reduce: Function::resolve_symbol(library, "ncclAllReduce"),
                send: Function::resolve_symbol(library, "ncclSend"),
                recv: Function::resolve_symbol(library, "ncclRecv"),
                group_start: Function::resolve_symbol(library, "ncclGroupStart"),
                group_end: Function::resolve_symbol(library, "ncclGroupEnd"),
            }
        };
        Ok(Self(Box::leak(functions.into())))
    }

    /// Passes `function` to `invoke_function`, and checks the `ncclResult_t`.
    fn call_function<F: Copy>(
        self,
        function: Function<F>,
        invoke_function: impl FnOnce(F) -> c_int,
    ) -> Result<()> {
        self.check_result(function.name, invoke_function(function.get_pointer()?))
    }

    fn check_result(self, function_name: &str, status: c_int) -> Result<()> {
        if status == NCCL_SUCCESS {
            return Ok(());
        }
        let get_last_error = self.0.get_last_error.get_pointer()?;
        // SAFETY: `ncclGetLastError` ignores its communicator, and returns a static string.
        let cause = unsafe { CStr::from_ptr(get_last_error(0)) }.to_string_lossy();
        bail!(
            "{function_name} failed with error {status} ({cause}). Set NCCL_DEBUG=INFO for details"
        )
    }

    /// Calls `ncclGetVersion`.
    pub fn get_version(self) -> Result<NcclVersion> {
        let mut code = 0;
        // SAFETY: the call writes one integer.
        unsafe { self.call_function(self.0.get_version, |function| function(&raw mut code)) }?;
        Ok(NcclVersion::from_code(code))
    }

    /// Calls `ncclGetUniqueId`.
    pub(super) fn get_unique_id(self) -> Result<UniqueId> {
        let mut id = UniqueId([0; NCCL_UNIQUE_ID_BYTES]);
        // SAFETY: the call writes one id.
        unsafe { self.call_function(self.0.get_unique_id, |function| function(&raw mut id)) }?;
        Ok(id)
    }

    /// Calls `ncclCommInitRank` on the GPU of this thread's CUDA context. Blocks until every rank
    /// has called it.
    pub(super) fn comm_init_rank(
        self,
        id: UniqueId,
        rank: usize,
        rank_count: usize,
    ) -> Result<Communicator> {
        let mut handle = 0;
        // SAFETY: the call writes one handle.
        unsafe {
            self.call_function(self.0.comm_init_rank, |function| {
                function(&raw mut handle, rank_count as c_int, id, rank as c_int)
            })?;
        }
        Ok(Communicator { nccl: self, handle, rank, rank_count })
    }
}

/// An `ncclComm_t`, which is never destroyed.
pub struct Communicator {
    nccl: NcclLibrary,
    handle: usize,
    rank: usize,
    rank_count: usize,
}

/// One `ncclSend` and one `ncclRecv`.
struct Exchange {
    /// The words of the input to send, and of the output to receive.
    indices: Range<usize>,
    destination_rank: usize,
    source_rank: usize,
}

impl Communicator {
    /// Enqueues `operation` on the stream of `buffer`.
    pub fn launch_operation(
        &mut self,
        buffer: &DeviceBuffer,
        operation: CollectiveOp,
    ) -> Result<()> {
        let Self { rank, rank_count, .. } = *self;
        let word_count = operation.word_count;
        match operation.kind {
            OperationKind::Collective(collective) => {
                self.launch_collective(buffer, collective, operation)
            }
            OperationKind::AllToAll => {
                let words_per_rank = word_count / rank_count;
                let exchanges = (0..rank_count).map(|peer| Exchange {
                    indices: peer * words_per_rank..(peer + 1) * words_per_rank,
                    destination_rank: peer,
                    source_rank: peer,
                });
                self.launch_exchanges(buffer, operation, exchanges)
            }
            OperationKind::SendRecv => {
                let exchange = Exchange {
                    indices: 0..word_count,
                    destination_rank: (rank + 1) % rank_count,
                    source_rank: (rank + rank_count - 1) % rank_count,
                };
                self.launch_exchanges(buffer, operation, [exchange])
            }
        }
    }

    /// Enqueues `exchanges` as one NCCL group.
    fn launch_exchanges(
        &mut self,
        buffer: &DeviceBuffer,
        operation: CollectiveOp,
        exchanges: impl IntoIterator<Item = Exchange>,
    ) -> Result<()> {
        let (nccl, comm, stream) = (self.nccl, self.handle, buffer.stream());
        // SAFETY: the call has no arguments.
        nccl.call_function(nccl.0.group_start, |function| unsafe { function() })?;
        for Exchange { indices, destination_rank, source_rank } in exchanges {
            for (function, offset, peer) in [
                (nccl.0.send, operation.input_offset, destination_rank),
                (nccl.0.recv, operation.output_offset, source_rank),
            ] {
                let address =
                    buffer.get_address_range(offset + indices.start..offset + indices.end).start();
                // SAFETY: `address` has `indices.len()` words, and is never freed.
                nccl.call_function(function, |function| unsafe {
                    function(address, indices.len(), NCCL_UINT32, peer as c_int, comm, stream)
                })?;
            }
        }
        // SAFETY: the call has no arguments.
        nccl.call_function(nccl.0.group_end, |function| unsafe { function() })
    }

    fn launch_collective(
        &mut self,
        buffer: &DeviceBuffer,
        collective: Collective,
        operation: CollectiveOp,
    ) -> Result<()> {
        let CollectiveOp { reduction, data_type, word_count, .. } = operation;
        let [input, output] = [operation.input_offset, operation.output_offset]
            .map(|offset| buffer.get_address_range(offset..offset + word_count).start());
        let (nccl, comm, stream) = (self.nccl, self.handle, buffer.stream());
        let [total_count, count_per_rank] = [word_count, word_count / self.rank_count]
            .map(|word_count| data_type.count_elements(word_count));
        let data_type = data_type as c_int;
        // SAFETY: `input` and `output` each have `word_count` words, and are never freed.
        unsafe {
            match collective {
                Collective::Broadcast => nccl.call_function(nccl.0.broadcast, |function| {
                    function(input, output, total_count, data_type, ROOT_RANK, comm, stream)
                }),
                Collective::Reduce => nccl.call_function(nccl.0.reduce, |function| {
                    function(
                        input,
                        output,
                        total_count,
                        data_type,
                        reduction,
                        ROOT_RANK,
                        comm,
                        stream,
                    )
                }),
                Collective::AllGather => nccl.call_function(nccl.0.all_gather, |function| {
                    function(input, output, count_per_rank, data_type, comm, stream)
                }),
                Collective::ReduceScatter => {
                    nccl.call_function(nccl.0.reduce_scatter, |function| {
                        function(input, output, count_per_rank, data_type, reduction, comm, stream)
                    })
                }
                Collective::AllReduce => nccl.call_function(nccl.0.all_reduce, |function| {
                    function(input, output, total_count, data_type, reduction, comm, stream)
                }),
            }
        }
    }
}
