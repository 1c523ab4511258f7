//! One of the two processes of a run: its open transports, and the commands that both execute.

use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use rustnet::stats::TransportUsage;
use rustnet::sys::get_host_name;
use rustnet_host::{BootstrapChannel, InternalTransport, NetContext, Plugin};
use serde::{Deserialize, Serialize};

use super::report::{EndpointInfo, TransportInfo, TransportKind};
use super::workload::{CommPair, Workload};
use super::{MAX_MESSAGE_BYTES, Options};
use crate::run::find_library;

/// One step of a run. `index` is 0 for the plugin, and 1 for NCCL's internal transport.
#[derive(Serialize, Deserialize)]
pub enum BenchCommand {
    /// Loads a transport, connects, and allocates buffers for messages of `message_sizes` bytes.
    Open {
        index: usize,
        send_device: String,
        receive_device: String,
        #[serde(rename = "sizes")]
        message_sizes: Vec<usize>,
    },
    /// Times the set-up of another pair of connections, and closes it.
    Reconnect { index: usize },
    /// Times round trips with messages of `message_bytes`.
    PingPong {
        index: usize,
        #[serde(rename = "size")]
        message_bytes: usize,
    },
    /// Times a burst of messages of `message_bytes`.
    Burst {
        index: usize,
        #[serde(rename = "size")]
        message_bytes: usize,
    },
    /// Closes every transport.
    Finish,
}

/// The sender is the client: it submits the commands, and reports the results.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Sender,
    Receiver,
}

struct OpenTransport {
    transport_info: TransportInfo,
    device: i32,
    device_name: String,
    net: NetContext,
    workload: Workload,
}

/// The state of one process.
pub struct BenchPeer<'a> {
    options: &'a Options,
    channel: BootstrapChannel,
    role: Role,
    transports: Vec<OpenTransport>,
}

impl<'a> BenchPeer<'a> {
    pub fn new(options: &'a Options, channel: BootstrapChannel, role: Role) -> Self {
        Self { options, channel, role, transports: Vec::new() }
    }

    /// Executes `command` in both processes, and returns the local samples in seconds.
    pub fn submit_command(&mut self, command: BenchCommand) -> Result<Vec<f64>> {
        self.channel.send_value(&command).context("lost the connection to the receiving end")?;
        self.execute_command_and_synchronize(&command)
    }

    /// Executes the sender's commands, up to [`BenchCommand::Finish`].
    pub fn run_server(&mut self) -> Result<()> {
        loop {
            let command =
                self.channel.receive_value().context("lost the connection to the sending end")?;
            self.execute_command_and_synchronize(&command)?;
            if matches!(command, BenchCommand::Finish) {
                return Ok(());
            }
        }
    }

    /// Describes the transport that was opened with `transport_index`.
    pub fn get_transport_info(&self, transport_index: usize) -> TransportInfo {
        self.transports[transport_index].transport_info.clone()
    }

    /// Returns when both processes have executed `command`. An error is also sent to the peer.
    fn execute_command_and_synchronize(&mut self, command: &BenchCommand) -> Result<Vec<f64>> {
        let samples = self.execute_command(command).inspect_err(|error| {
            let role = if self.role == Role::Sender { "sending" } else { "receiving" };
            self.channel.send_error(&format!("at the {role} end: {error:#}"));
        })?;
        self.channel.exchange_value(&())?;
        Ok(samples)
    }

    fn execute_command(&mut self, command: &BenchCommand) -> Result<Vec<f64>> {
        let is_sender = self.role == Role::Sender;
        match *command {
            BenchCommand::Open {
                index: transport_index,
                ref send_device,
                ref receive_device,
                ref message_sizes,
            } => {
                let device = if is_sender { send_device } else { receive_device };
                Ok(vec![self.open_transport(transport_index, device, message_sizes)?])
            }
            BenchCommand::Reconnect { index: transport_index } => {
                let OpenTransport { net, device, .. } =
                    get_transport(&mut self.transports, transport_index)?;
                let comms = CommPair::connect_comms(net, *device, &mut self.channel)?;
                let setup_seconds = comms.setup_seconds;
                comms.close_comms(net)?;
                Ok(vec![setup_seconds])
            }
            BenchCommand::PingPong { index: transport_index, message_bytes } => {
                let workload = &mut get_transport(&mut self.transports, transport_index)?.workload;
                if is_sender {
                    return workload.send_pings(message_bytes, &mut self.channel);
                }
                workload.echo_pings(message_bytes, &mut self.channel)?;
                Ok(Vec::new())
            }
            BenchCommand::Burst { index: transport_index, message_bytes } => {
                let workload = &mut get_transport(&mut self.transports, transport_index)?.workload;
                if is_sender {
                    return Ok(vec![workload.send_burst(message_bytes, &mut self.channel)?]);
                }
                workload.receive_burst(message_bytes, &mut self.channel)?;
                Ok(Vec::new())
            }
            BenchCommand::Finish => {
                for OpenTransport { net, workload, .. } in self.transports.drain(..) {
                    workload.close_workload()?;
                    net.finalize()?;
                }
                Ok(Vec::new())
            }
        }
    }

    /// Returns the set-up time of the transport's first connections, in seconds.
    fn open_transport(
        &mut self,
        transport_index: usize,
        device: &str,
        message_sizes: &[usize],
    ) -> Result<f64> {
        let expected_index = self.transports.len();
        ensure!(
            transport_index == expected_index,
            "the peer opened transport {transport_index}, expected {expected_index}"
        );
        ensure!(
            message_sizes.iter().all(|&size_bytes| size_bytes <= MAX_MESSAGE_BYTES),
            "a message size is over 1G"
        );
        let plugin_kind = self.transports.first().map(|transport| transport.transport_info.kind);
        let (plugin, name) = match plugin_kind {
            None => self.load_plugin()?,
            Some(kind) => self.load_internal_transport(kind)?,
        };
        let start_time = Instant::now();
        let net = plugin.init().with_context(|| format!("{name} cannot serve on this host"))?;
        let init_ms = start_time.elapsed().as_secs_f64() * 1e3;
        // NCCL's transport uses the NIC that the plugin used, which may have another index there.
        let requested_device =
            self.transports.first().map_or(device, |transport| &transport.device_name);
        let (device, device_name) =
            net.find_device(requested_device).with_context(|| name.clone())?;
        let local = EndpointInfo { host: get_host_name(), device: device_name.clone(), init_ms };
        let remote = self.channel.exchange_value(&local)?;
        let (sender, receiver) = match self.role {
            Role::Sender => (local, remote),
            Role::Receiver => (remote, local),
        };
        let comms = CommPair::connect_comms(&net, device, &mut self.channel)?;
        let setup_seconds = comms.setup_seconds;
        let workload = Workload::new(net.clone(), comms, message_sizes)?;
        let kind = plugin_kind.unwrap_or_else(|| query_transport_kind(&plugin));
        let transport_info = TransportInfo { name, kind, sender, receiver };
        self.transports.push(OpenTransport { transport_info, device, device_name, net, workload });
        Ok(setup_seconds)
    }

    /// Returns the plugin under test, and its name.
    fn load_plugin(&self) -> Result<(Plugin, String)> {
        let plugin = match &self.options.library {
            Some(library) => Plugin::load_library(library, None)?,
            None => Plugin::load_library(find_library(None)?, None)?,
        };
        let name = plugin.name();
        Ok((plugin, name))
    }

    /// Returns NCCL's internal transport of the `kind` that the plugin used, and its name.
    fn load_internal_transport(&self, kind: TransportKind) -> Result<(Plugin, String)> {
        let nccl_path =
            self.options.baseline_nccl.as_ref().context("give --against at both ends")?;
        let transport = match kind {
            TransportKind::Rdma => InternalTransport::Ib,
            TransportKind::Tcp => InternalTransport::Socket,
            TransportKind::Unknown => bail!("the plugin does not report which transport it uses"),
        };
        let (plugin, version) = transport
            .load_transport(nccl_path)
            .with_context(|| format!("cannot use {}", nccl_path.display()))?;
        let name = format!("NCCL {version} {}", plugin.name());
        Ok((plugin, name))
    }
}

fn get_transport(
    transports: &mut [OpenTransport],
    transport_index: usize,
) -> Result<&mut OpenTransport> {
    transports
        .get_mut(transport_index)
        .with_context(|| format!("transport {transport_index} is not open"))
}

/// NCCL's ABI has no call for this, so rustnet exports one. For another plugin it is unknown.
fn query_transport_kind(plugin: &Plugin) -> TransportKind {
    // SAFETY: the symbol's name includes the revision of its type, and `plugin` keeps the library
    // open.
    let get_usage =
        unsafe { plugin.find_symbol::<extern "C" fn() -> TransportUsage>(TransportUsage::SYMBOL) };
    match get_usage.map(|get_usage| get_usage()) {
        Some(TransportUsage { has_tcp: true, .. }) => TransportKind::Tcp,
        Some(TransportUsage { has_rdma: true, .. }) => TransportKind::Rdma,
        _ => TransportKind::Unknown,
    }
}
