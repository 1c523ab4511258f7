//! PCIe Access Control Services (ACS) on the switches between a GPU and a NIC.
//!
//! ACS redirects their peer-to-peer traffic through the root complex, which slows or breaks
//! GPUDirect.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::{fs, io};

use rustnet::ib::topology::list_bridges;

use super::report::{Finding, Report};
use super::sysroot::{Sysroot, get_file_name};

// PCIe extended capabilities.
const FIRST_CAPABILITY_OFFSET: usize = 0x100;
const CAPABILITY_ID_MASK: u32 = 0xffff;
const NEXT_CAPABILITY_SHIFT: u32 = 20;
const ACS_CAPABILITY_ID: u32 = 0x000d;
/// The dword with the ACS capability register, and above it the control register.
const ACS_REGISTERS_OFFSET: usize = 4;
const ACS_CONTROL_SHIFT: u32 = 16;

// Bits of the ACS control register.
const ACS_REQUEST_REDIRECT: u32 = 0x4;
const ACS_COMPLETION_REDIRECT: u32 = 0x8;
const ACS_EGRESS_CONTROL: u32 = 0x20;
const ACS_REDIRECT_MASK: u32 = ACS_REQUEST_REDIRECT | ACS_COMPLETION_REDIRECT | ACS_EGRESS_CONTROL;

/// Adds a finding for each bridge that redirects or cannot be read, and one for the rest.
pub fn run_checks(sysroot: &Sysroot, report: &mut Report) {
    let bridges = match find_gpudirect_bridges(sysroot) {
        Ok(bridges) => bridges,
        Err(error) => return report.add_finding(Finding::new_unknown("bridges", error)),
    };
    let is_vm = is_virtual_machine(sysroot);
    let mut direct_bridge_count = 0;
    for (bridge, device_pair) in &bridges {
        let address = get_file_name(bridge);
        match fs::read(bridge.join("config")).ok().as_deref().and_then(parse_acs_control) {
            Some(acs_control) if acs_control & ACS_REDIRECT_MASK == 0 => direct_bridge_count += 1,
            Some(acs_control) => {
                report.add_finding(describe_redirect(address, acs_control, device_pair, is_vm))
            }
            None => {
                let evidence = format!("cannot read ACS on this bridge between {device_pair}");
                let fix = "Run as root, outside any container.";
                report.add_finding(Finding::new_unknown(address, evidence).with_fix(fix));
            }
        }
    }
    if direct_bridge_count > 0 {
        let evidence = format!("{direct_bridge_count} between GPUs and NICs do not redirect");
        report.add_finding(Finding::new_ok("bridges", evidence));
    } else if report.is_empty() {
        report.add_finding(match sysroot.list_rdma_devices() {
            Ok(nics) if is_vm && !nics.is_empty() => {
                Finding::new_unknown("bridges", "a virtual machine hides the real PCIe switches")
            }
            _ => Finding::new_ok("bridges", "no GPU shares a PCIe switch with an RDMA NIC"),
        });
    }
}

/// Maps each bridge that carries GPUDirect traffic to a description of one GPU and NIC that use it.
/// By default, NCCL uses GPUDirect only where the two have a common bridge below the CPU.
fn find_gpudirect_bridges(sysroot: &Sysroot) -> io::Result<BTreeMap<PathBuf, String>> {
    let gpus: Vec<_> = sysroot.list_gpus()?.iter().flat_map(fs::canonicalize).collect();
    let mut bridges = BTreeMap::new();
    for nic in sysroot.list_rdma_devices()? {
        // A software device has no PCI device.
        let Ok(nic_pci_path) = nic.join("device").canonicalize() else { continue };
        for gpu in &gpus {
            let common_bridge = list_bridges(gpu).find(|bridge| nic_pci_path.starts_with(bridge));
            let Some(common_bridge) = common_bridge else { continue };
            let device_pair = format!("GPU {} and {}", get_file_name(gpu), get_file_name(&nic));
            for bridge in list_bridges(gpu).chain(list_bridges(&nic_pci_path)) {
                if !common_bridge.starts_with(bridge) {
                    bridges.entry(bridge.into()).or_insert_with(|| device_pair.clone());
                }
            }
        }
    }
    Ok(bridges)
}

/// Returns the ACS control register, or 0 if the device has none. Returns `None` if the
/// configuration space is truncated, as it is for every user but root.
fn parse_acs_control(config_space: &[u8]) -> Option<u32> {
    let read_dword =
        |offset: usize| Some(u32::from_le_bytes(*config_space.get(offset..)?.first_chunk()?));
    let mut offset = FIRST_CAPABILITY_OFFSET;
    // A faulty device's capability list can be circular.
    for _ in 0..config_space.len() / size_of::<u32>() {
        let header = read_dword(offset)?;
        if header & CAPABILITY_ID_MASK == ACS_CAPABILITY_ID {
            return Some(read_dword(offset + ACS_REGISTERS_OFFSET)? >> ACS_CONTROL_SHIFT);
        }
        offset = (header >> NEXT_CAPABILITY_SHIFT) as usize;
        if offset == 0 {
            return Some(0);
        }
    }
    None
}

fn describe_redirect(address: &str, acs_control: u32, device_pair: &str, is_vm: bool) -> Finding {
    let evidence =
        format!("ACS (control {acs_control:#06x}) redirects traffic between {device_pair}");
    Finding::new_warning(address, evidence).with_fix(if is_vm {
        "A virtual machine needs ACS, so leave it on. Ask the provider to enable ATS on the NIC."
            .into()
    } else {
        format!(
            "Unless this node hosts virtual machines, turn ACS off in the firmware, or until the \
             next boot with `setpci -s {address} ECAP_ACS+0x6.w=0000`."
        )
    })
}

fn is_virtual_machine(sysroot: &Sysroot) -> bool {
    // Arm CPUs have no `hypervisor` flag, but their firmware names the hypervisor.
    let product_name = sysroot.read_text("sys/class/dmi/id/product_name").unwrap_or_default();
    sysroot.read_text("proc/cpuinfo").is_ok_and(|cpuinfo| cpuinfo.contains(" hypervisor"))
        || ["Virtual", "KVM", "Compute Engine"].iter().any(|name| product_name.contains(name))
}
