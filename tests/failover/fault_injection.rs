//! Injects faults into a rail or the management network, with the mock NIC or Soft-RoCE.

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use mock_verbs::{Device, Gid};

pub const SENDER: usize = 0;
pub const RECEIVER: usize = 1;

/// A host index and a rail index.
pub type Nic = (usize, usize);

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    PortDown,
    /// Drops this percentage of packets, with no async event.
    Loss(u8),
    /// Removes the port's address. Clearing the fault restores it at another GID index.
    NoAddress,
    /// Delays packets by 300 ms.
    Congestion,
}

#[derive(Clone, Copy, PartialEq)]
pub enum FaultInjector {
    Mock,
    /// The rails that `ci/guest` creates.
    SoftRoce,
}

impl FaultInjector {
    pub fn get_device_name(self, (host_index, rail_index): Nic) -> String {
        match self {
            Self::Mock => format!("mlx5_{rail_index}"),
            Self::SoftRoce => format!("rxe_{}{rail_index}", ["a", "b"][host_index]),
        }
    }

    pub fn set_fault(self, fabric_dir: &Path, nic: Nic, fault: Fault, is_active: bool) {
        if self == Self::SoftRoce {
            return set_fault_in_guest(nic, fault, is_active);
        }
        open_mock_nics(fabric_dir, nic.0).modify_device(&self.get_device_name(nic), |device| {
            let port = &mut device.ports[0];
            match fault {
                Fault::PortDown => port.is_active = !is_active,
                Fault::Loss(percent) => port.loss_percent = percent * u8::from(is_active),
                Fault::NoAddress if is_active => port.gids.clear(),
                Fault::NoAddress => port.gids = [(7, Gid::new_v2(&get_ip_address(nic)))].into(),
                Fault::Congestion => port.delay_ms = 300 * u32::from(is_active),
            }
        });
    }
}

fn get_ip_address((host_index, rail_index): Nic) -> String {
    format!("10.77.{rail_index}.{}", host_index + 1)
}

/// Creates a mock RoCE HCA with one address. Every rail can reach every other.
pub fn create_hca(nic @ (host_index, rail_index): Nic) -> Device {
    let mut hca = Device::new_roce(
        &FaultInjector::Mock.get_device_name(nic),
        (16 * host_index + rail_index) as u8,
        &get_ip_address(nic),
    );
    hca.ports[0].gids.retain(|gid_index, _| *gid_index == 3);
    // A plain RDMA write to GPU memory is placed only when a read or a receive completion requires
    // it.
    hca.gpu_placement_delay_ms = u32::MAX;
    hca.checks_empty_writes = true;
    hca
}

/// Opens the mock NICs of host `host_index`.
pub fn open_mock_nics(fabric_dir: &Path, host_index: usize) -> mock_verbs::Host {
    mock_verbs::Host::open_file(&fabric_dir.join(format!("host{host_index}.json")))
}

fn set_fault_in_guest(nic: Nic, fault: Fault, is_active: bool) {
    let link = FaultInjector::SoftRoce.get_device_name(nic).replace("rxe_", "");
    let set_netem = |arguments: String| match is_active {
        true => run_batch("tc", &format!("qdisc add dev {link} root netem {arguments}")),
        false => run_batch("tc", &format!("qdisc del dev {link} root")),
    };
    match (fault, get_ip_address(nic)) {
        (Fault::PortDown, _) => set_link_state(&link, !is_active),
        (Fault::Loss(percent), _) => set_netem(format!("loss {percent}%")),
        (Fault::Congestion, _) => set_netem("delay 300ms".into()),
        (Fault::NoAddress, address) if is_active => {
            run_batch("ip", &format!("addr del {address}/24 dev {link}"))
        }
        // A temporary address occupies the old GID index meanwhile.
        (Fault::NoAddress, address) => run_batch(
            "ip",
            &format!(
                "addr add 10.78.0.1/32 dev {link}\naddr add {address}/24 dev {link}\n\
                 addr del 10.78.0.1/32 dev {link}"
            ),
        ),
    }
}

/// The only interface of a fixture that `with_namespaces` made.
pub const MANAGEMENT_INTERFACE: &str = "eth0";

pub fn set_link_state(link: &str, is_up: bool) {
    run_batch("ip", &format!("link set {link} {}", if is_up { "up" } else { "down" }));
}

fn run_batch(program: &str, commands: &str) {
    let child = Command::new(program).args(["-batch", "-"]).stdin(Stdio::piped()).spawn();
    let mut child = child.unwrap_or_else(|error| panic!("cannot run {program}: {error}"));
    writeln!(child.stdin.take().unwrap(), "{commands}").unwrap();
    assert!(child.wait().unwrap().success(), "{program} failed on commands: {commands}");
}
