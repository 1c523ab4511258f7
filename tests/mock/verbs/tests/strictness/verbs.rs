//! A minimal verbs client that permits invalid calls. Objects are freed only if a test destroys
//! them.

use std::ffi::c_int;
use std::os::fd::AsRawFd;
use std::sync::LazyLock;
use std::{io, ptr};

use libloading::os::unix::Library;
use rustnet_bindings::verbs::*;
use rustnet_host::Buffer;
use rustnet_test::wait_until;

pub const FULL_ACCESS: u32 =
    IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
pub const QUEUE_DEPTH: u32 = 8;

/// Calls the function that `dlvsym` finds for `name` and `version`, as NCCL does.
pub fn call_versioned_symbol(name: &str, version: &str, arguments: &[usize]) -> usize {
    static LIBRARY_HANDLE: LazyLock<usize> = LazyLock::new(|| {
        // SAFETY: the mock has no initializer.
        unsafe { Library::new("libibverbs.so.1") }.unwrap().into_raw() as usize
    });
    let mut words = [0; 6];
    words[..arguments.len()].copy_from_slice(arguments);
    let (name, version) = (format!("{name}\0"), format!("IBVERBS_{version}\0"));
    // SAFETY: each argument occupies one word, extra arguments are ignored, and the tests pass
    // valid ones.
    unsafe {
        let symbol =
            libc::dlvsym(*LIBRARY_HANDLE as _, name.as_ptr().cast(), version.as_ptr().cast());
        let function: Option<extern "C" fn(usize, usize, usize, usize, usize, usize) -> usize> =
            std::mem::transmute(symbol);
        function.expect(&name)(words[0], words[1], words[2], words[3], words[4], words[5])
    }
}

macro_rules! ibv {
    ($name:ident $version:literal($($argument:expr),*)) => {
        $crate::verbs::call_versioned_symbol(concat!("ibv_", stringify!($name)), $version, &[$($argument as usize),*])
    };
    ($name:ident($($argument:expr),*)) => { ibv!($name "1.1"($($argument),*)) };
}
pub(crate) use ibv;

/// Converts the result of a verb that returns a pointer, or null and sets errno.
fn to_object<T>(address: usize) -> Result<&'static T, c_int> {
    // SAFETY: a verb returned `address`, and no test uses an object after destroying it.
    unsafe { (address as *const T).as_ref() }
        .ok_or_else(|| io::Error::last_os_error().raw_os_error().unwrap())
}

pub fn as_mut_ptr<T>(object: &T) -> *mut T {
    ptr::from_ref(object).cast_mut()
}

pub fn check_status(status: usize) -> Result<(), c_int> {
    if status as c_int == 0 { Ok(()) } else { Err(status as c_int) }
}

/// An open device context and its PD.
#[derive(Clone, Copy)]
pub struct Nic {
    pub context: &'static ibv_context,
    pub pd: &'static ibv_pd,
}

/// A buffer and its MR.
#[derive(Clone, Copy)]
pub struct RegisteredMemory {
    pub buffer: Buffer,
    pub mr: &'static ibv_mr,
}

impl RegisteredMemory {
    pub fn to_sge(self) -> ibv_sge {
        ibv_sge {
            addr: self.buffer.address() as u64,
            length: self.buffer.len() as u32,
            lkey: self.mr.lkey,
        }
    }

    pub fn slice(self, offset: usize, length_bytes: usize) -> Self {
        Self { buffer: self.buffer.slice(offset, length_bytes), ..self }
    }
}

impl Nic {
    pub fn open_device(device_index: usize) -> Result<Self, c_int> {
        let device =
            to_object::<usize>(ibv!(get_device_list(0)) + device_index * size_of::<usize>())?;
        let context = to_object(ibv!(open_device(*device)))?;
        Ok(Self { context, pd: to_object(ibv!(alloc_pd(as_mut_ptr(context))))? })
    }

    pub fn register_buffer(
        self,
        buffer: Buffer,
        access_flags: u32,
    ) -> Result<RegisteredMemory, c_int> {
        let mr = ibv!(reg_mr_iova2 "1.8"(as_mut_ptr(self.pd), buffer.address(), buffer.len(), buffer.address(), access_flags));
        Ok(RegisteredMemory { buffer, mr: to_object(mr)? })
    }

    pub fn register_dma_buf(
        self,
        buffer: Buffer,
        dma_buf_fd: Option<&dyn AsRawFd>,
    ) -> Result<RegisteredMemory, c_int> {
        let dma_buf_fd = dma_buf_fd.map_or(-1, AsRawFd::as_raw_fd);
        let mr = ibv!(reg_dmabuf_mr "1.12"(as_mut_ptr(self.pd), 0, buffer.len(), buffer.address(), dma_buf_fd, FULL_ACCESS));
        Ok(RegisteredMemory { buffer, mr: to_object(mr)? })
    }

    /// Allocates and registers `length_bytes` of host memory, filled from `seed`.
    pub fn allocate_memory(self, length_bytes: usize, seed: usize) -> RegisteredMemory {
        let buffer = Buffer::allocate_host(length_bytes).unwrap();
        buffer.fill_pattern(seed);
        self.register_buffer(buffer, FULL_ACCESS).unwrap()
    }

    pub fn create_qp(self) -> Qp {
        self.create_qp_with(2 * QUEUE_DEPTH, 64).unwrap()
    }

    /// Creates a QP connected to itself on the HCA with index `hca_index`.
    pub fn connect_loopback(self, hca_index: u16) -> Qp {
        let qp = self.create_qp();
        qp.connect_qp(create_qp_attr(hca_index, qp.qp_num)).unwrap();
        qp
    }

    pub fn create_qp_with(self, completion_count: u32, max_inline_data: u32) -> Result<Qp, c_int> {
        let cq = to_object(ibv!(create_cq(as_mut_ptr(self.context), completion_count, 0, 0, 0)))?;
        let capabilities = ibv_qp_cap {
            max_send_wr: QUEUE_DEPTH,
            max_recv_wr: QUEUE_DEPTH,
            max_send_sge: 2,
            max_recv_sge: 1,
            max_inline_data,
        };
        let (send_cq, recv_cq) = (as_mut_ptr(cq), as_mut_ptr(cq));
        let init_attr = ibv_qp_init_attr {
            send_cq,
            recv_cq,
            cap: capabilities,
            qp_type: IBV_QPT_RC,
            ..Default::default()
        };
        let handle = ibv!(create_qp(as_mut_ptr(self.pd), as_mut_ptr(&init_attr)));
        Ok(Qp { nic: self, cq, qp_num: to_object::<ibv_qp>(handle)?.qp_num, handle: handle as _ })
    }

    /// Returns and acknowledges the next pending async event.
    pub fn poll_event(self) -> Option<ibv_event_type> {
        // SAFETY: `async_fd` is open as long as the context is.
        unsafe { libc::fcntl(self.context.async_fd, libc::F_SETFL, libc::O_NONBLOCK) };
        let mut event = ibv_async_event::default();
        check_status(ibv!(get_async_event(as_mut_ptr(self.context), &raw mut event))).ok()?;
        ibv!(ack_async_event(&raw const event));
        Some(event.event_type)
    }
}

/// An RC QP and its CQ.
#[derive(Clone, Copy)]
pub struct Qp {
    pub nic: Nic,
    pub cq: &'static ibv_cq,
    pub handle: *mut ibv_qp,
    pub qp_num: u32,
}

/// Returns the attributes for all transitions that connect to the QP `peer_qp_num` on the HCA
/// `hca_index`.
pub fn create_qp_attr(hca_index: u16, peer_qp_num: u32) -> ibv_qp_attr {
    ibv_qp_attr {
        port_num: 1,
        qp_access_flags: FULL_ACCESS,
        path_mtu: IBV_MTU_4096,
        dest_qp_num: peer_qp_num,
        ah_attr: ibv_ah_attr { dlid: hca_index + 1, port_num: 1, ..Default::default() },
        max_rd_atomic: 1,
        max_dest_rd_atomic: 1,
        min_rnr_timer: 12,
        timeout: 8,
        retry_cnt: 7,
        rnr_retry: 7,
        ..Default::default()
    }
}

impl Qp {
    pub fn modify_qp(
        self,
        qp_state: ibv_qp_state,
        attributes: ibv_qp_attr,
        mask: u32,
    ) -> Result<(), c_int> {
        check_status(ibv!(modify_qp(
            self.handle,
            as_mut_ptr(&ibv_qp_attr { qp_state, ..attributes }),
            mask | IBV_QP_STATE
        )))
    }

    pub fn connect_qp(self, attributes: ibv_qp_attr) -> Result<(), c_int> {
        let responder_mask = IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
        let retry_mask = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        self.modify_qp(
            IBV_QPS_INIT,
            attributes,
            IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
        )?;
        self.modify_qp(
            IBV_QPS_RTR,
            attributes,
            IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | responder_mask,
        )?;
        self.modify_qp(
            IBV_QPS_RTS,
            attributes,
            IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | retry_mask,
        )
    }

    pub fn post_send(
        self,
        opcode: ibv_wr_opcode,
        send_flags: u32,
        local_memory: &[ibv_sge],
        remote_memory: ibv_sge,
    ) -> Result<(), c_int> {
        let (sg_list, num_sge) = (local_memory.as_ptr().cast_mut(), local_memory.len() as c_int);
        let mut request =
            ibv_send_wr { opcode, send_flags, sg_list, num_sge, ..Default::default() };
        (request.wr.rdma.remote_addr, request.wr.rdma.rkey) =
            (remote_memory.addr, remote_memory.lkey);
        // SAFETY: `request` and its scatter list are initialized.
        check_status(unsafe {
            self.nic.context.ops.post_send.unwrap()(self.handle, &mut request, &mut ptr::null_mut())
        } as usize)
    }

    pub fn post_recv(self, mut sge: ibv_sge) -> Result<(), c_int> {
        let mut request = ibv_recv_wr { sg_list: &mut sge, num_sge: 1, ..Default::default() };
        // SAFETY: `request` and its scatter list are initialized.
        check_status(unsafe {
            self.nic.context.ops.post_recv.unwrap()(self.handle, &mut request, &mut ptr::null_mut())
        } as usize)
    }

    /// Returns the status of the next CQE, if there is one.
    pub fn poll_completion(self) -> Option<ibv_wc_status> {
        let mut completion = ibv_wc::default();
        // SAFETY: `completion` has capacity for one CQE.
        let cqe_count = unsafe {
            self.nic.context.ops.poll_cq.unwrap()(as_mut_ptr(self.cq), 1, &mut completion)
        };
        (cqe_count == 1).then_some(completion.status)
    }

    pub fn wait_for_completion(self) -> ibv_wc_status {
        wait_until("a completion", || self.poll_completion())
    }

    pub fn post_signaled(
        self,
        opcode: ibv_wr_opcode,
        local_memory: RegisteredMemory,
        remote_memory: RegisteredMemory,
    ) {
        self.post_send(opcode, IBV_SEND_SIGNALED, &[local_memory.to_sge()], remote_memory.to_sge())
            .unwrap();
    }

    pub fn write_remote(self, source: RegisteredMemory, target: RegisteredMemory) -> ibv_wc_status {
        self.post_signaled(IBV_WR_RDMA_WRITE, source, target);
        self.wait_for_completion()
    }

    pub fn read_remote(self, target: RegisteredMemory, source: RegisteredMemory) -> ibv_wc_status {
        self.post_signaled(IBV_WR_RDMA_READ, target, source);
        self.wait_for_completion()
    }
}
