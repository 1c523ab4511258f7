//! One side of a connection, with blocking calls.

use std::cell::RefCell;

use rustnet_host::{
    Buffer, Comm, Error, MemoryType, Mismatch, NetContext, RegisteredBuffer, Request, Sizes,
};

use crate::{Peer, gpu, wait_until};

/// Writes the payload of `seed` into host or GPU memory.
pub fn fill_buffer(buffer: Buffer, seed: usize) {
    match buffer.memory_type() {
        MemoryType::Cuda if !buffer.is_empty() => gpu::fill_buffer(buffer, seed),
        MemoryType::Cuda => {}
        MemoryType::Host => buffer.fill_pattern(seed),
    }
}

/// Checks that host or GPU memory holds the payload of `seed`.
pub fn verify_buffer(buffer: Buffer, seed: usize) -> Result<(), Mismatch> {
    match buffer.memory_type() {
        MemoryType::Cuda if !buffer.is_empty() => gpu::verify_buffer(buffer, seed),
        MemoryType::Cuda => Ok(()),
        MemoryType::Host => buffer.verify_pattern(seed),
    }
}

/// A send or receive comm, and the buffers that are registered with it.
pub struct TestComm {
    pub net: NetContext,
    pub comm: Comm,
    pub is_sender: bool,
    /// The memory type that [`Self::allocate_buffer`] returns. The default is host memory.
    pub memory_type: MemoryType,
    registered_buffers: RefCell<Vec<RegisteredBuffer>>,
}

impl TestComm {
    pub fn new(net: &NetContext, comm: Comm, is_sender: bool) -> Self {
        Self {
            net: net.clone(),
            comm,
            is_sender,
            memory_type: MemoryType::Host,
            registered_buffers: RefCell::default(),
        }
    }

    /// Opens the send comm, while `peer` calls [`Self::accept_from_peer`].
    #[track_caller]
    pub fn connect_to_peer(net: &NetContext, device_index: i32, peer: &Peer) -> Self {
        let mut handle = peer.receive_value();
        Self::new(
            net,
            wait_until("connect", || net.connect(device_index, &mut handle).unwrap()),
            true,
        )
    }

    /// Opens the receive comm. As in NCCL, the listener is closed immediately afterwards.
    #[track_caller]
    pub fn accept_from_peer(net: &NetContext, device_index: i32, peer: &Peer) -> Self {
        let (listener, handle) = net.listen(device_index).unwrap();
        peer.send_value(&handle);
        let comm = wait_until("accept", || net.accept(listener).unwrap());
        net.close_listen(listener).unwrap();
        Self::new(net, comm, false)
    }

    /// Opens a send comm and its receive comm on this thread.
    #[track_caller]
    pub fn connect_pair(net: &NetContext, send_device: i32, recv_device: i32) -> (Self, Self) {
        let (listener, mut handle) = net.listen(recv_device).unwrap();
        let (mut sender, mut receiver) = (None, None);
        let (sender, receiver) = wait_until("connect and accept", || {
            sender = sender.or_else(|| net.connect(send_device, &mut handle).unwrap());
            receiver = receiver.or_else(|| net.accept(listener).unwrap());
            sender.zip(receiver)
        });
        net.close_listen(listener).unwrap();
        (Self::new(net, sender, true), Self::new(net, receiver, false))
    }

    pub fn allocate_buffer(&self, len: usize) -> Buffer {
        match self.memory_type {
            MemoryType::Host => Buffer::allocate_host(len).unwrap(),
            MemoryType::Cuda => gpu::alloc_buffer(len),
        }
    }

    /// Registers `buffer` until this comm is closed.
    #[track_caller]
    pub fn register_buffer(&self, buffer: Buffer) -> RegisteredBuffer {
        let region = self.net.reg_mr(self.comm, buffer).unwrap();
        self.registered_buffers.borrow_mut().push(region);
        region
    }

    /// Allocates and registers `len` bytes that hold the payload of `seed`.
    #[track_caller]
    pub fn allocate_region(&self, len: usize, seed: usize) -> RegisteredBuffer {
        let buffer = self.allocate_buffer(len);
        fill_buffer(buffer, seed);
        self.register_buffer(buffer)
    }

    /// Calls `isend` or `irecv`, by this comm's direction. Returns `None` if the caller must retry.
    pub fn try_post_request(
        &self,
        region: RegisteredBuffer,
        tag: i32,
    ) -> Result<Option<Request>, Error> {
        if self.is_sender {
            self.net.isend(self.comm, region, tag)
        } else {
            self.net.irecv(self.comm, &[(region, tag)])
        }
    }

    #[track_caller]
    pub fn post_request(&self, region: RegisteredBuffer, tag: i32) -> Request {
        wait_until("a request", || self.try_post_request(region, tag).unwrap())
    }

    #[track_caller]
    pub fn post_group(&self, group: &[(RegisteredBuffer, i32)]) -> Request {
        wait_until("a request", || self.net.irecv(self.comm, group).unwrap())
    }

    #[track_caller]
    pub fn wait_for_result(&self, request: Request) -> Result<Sizes, Error> {
        wait_until("a request to complete", || self.net.test(request).transpose())
    }

    #[track_caller]
    pub fn wait_for_request(&self, request: Request) -> Sizes {
        self.wait_for_result(request).unwrap()
    }

    /// Makes received bytes visible to the GPU. Like NCCL, calls `iflush` only if a GPU buffer is
    /// not empty.
    #[track_caller]
    pub fn flush_regions(&self, received_regions: &[RegisteredBuffer]) {
        let needs_flush = |region: &RegisteredBuffer| {
            region.buffer.memory_type() == MemoryType::Cuda && !region.buffer.is_empty()
        };
        if received_regions.iter().any(needs_flush)
            && let Some(request) = self.net.iflush(self.comm, received_regions).unwrap()
        {
            self.wait_for_request(request);
        }
    }

    /// Sends or receives one message. Returns its size in bytes, or the first error.
    #[track_caller]
    pub fn try_transfer(&self, region: RegisteredBuffer) -> Result<usize, Error> {
        let request = wait_until("a request", || self.try_post_request(region, 0).transpose())?;
        Ok(self.wait_for_result(request)?[0] as usize)
    }

    /// Transfers the payload of `seed` through all of `region`, and verifies it at the receiver.
    #[track_caller]
    pub fn transfer_and_verify_message(&self, region: RegisteredBuffer, seed: usize) {
        fill_buffer(region.buffer, if self.is_sender { seed } else { seed + 1 });
        assert_eq!(self.try_transfer(region).unwrap(), region.buffer.len());
        if !self.is_sender {
            self.flush_regions(&[region]);
            verify_buffer(region.buffer, seed).unwrap();
        }
    }

    #[track_caller]
    pub fn deregister_all_mrs(&self) {
        for region in self.registered_buffers.take() {
            self.net.dereg_mr(self.comm, region).unwrap();
        }
    }

    /// Deregisters and then closes, which is NCCL's order.
    #[track_caller]
    pub fn close_comm(self) {
        self.deregister_all_mrs();
        let close_comm =
            if self.is_sender { NetContext::close_send } else { NetContext::close_recv };
        close_comm(&self.net, self.comm).unwrap();
    }
}
