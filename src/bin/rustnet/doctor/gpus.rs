//! The driver, and each GPU's fabric state and BAR1. No CUDA context is created.

use rustnet::safety::nvls::MulticastFault;
use rustnet::sys::cuda::{self, CudaError, Gpu};
use rustnet::sys::nvml::{Bar1Info, FabricState, NvmlDevice, NvmlError};

use super::report::{Finding, Report, Status};
use super::sysroot::Sysroot;

const MIB: u64 = 1 << 20;
/// NCCL's internal buffers can need this much BAR1 space.
const MIN_FREE_BAR1_BYTES: u64 = 1024 * MIB;

/// Adds a finding about the CUDA driver, and three for each visible GPU.
pub fn run_checks(sysroot: &Sysroot, report: &mut Report) {
    let gpus = match cuda::initialize_driver()
        .and_then(|()| Ok((cuda::get_driver_version()?, Gpu::list_gpus()?)))
    {
        Ok((version, gpus)) => {
            let (major, minor, gpu_count) = (version / 1000, version % 1000 / 10, gpus.len());
            let evidence = format!("CUDA {major}.{minor}; visible GPUs: {gpu_count}");
            let status = if gpu_count > 0 { Status::Ok } else { Status::Warn };
            report.add_finding(Finding::new(status, "driver", evidence));
            gpus
        }
        Err(error) => return report.add_finding(diagnose_cuda_error(sysroot, &error)),
    };
    for gpu in gpus {
        match gpu.query_name().and_then(|name| Ok((name, gpu.query_pci_address()?))) {
            Ok((name, address)) => {
                report.add_finding(Finding::new_ok(gpu, format!("{name} at {address}")));
                let device = NvmlDevice::from_pci_address(&address);
                report.add_finding(check_fabric(
                    gpu,
                    device.clone().and_then(NvmlDevice::query_fabric_state),
                ));
                report.add_finding(check_bar1(gpu, device.and_then(NvmlDevice::query_bar1)));
            }
            Err(error) => report.add_finding(Finding::new_unknown(gpu, error)),
        }
    }
}

fn diagnose_cuda_error(sysroot: &Sysroot, error: &CudaError) -> Finding {
    let pci_gpu_count = sysroot.list_gpus().map(|gpus| gpus.len());
    let evidence = match &pci_gpu_count {
        Ok(gpu_count) => format!("{error}; NVIDIA GPUs on the PCI bus: {gpu_count}"),
        Err(list_error) => format!("{error}; {list_error}"),
    };
    let install_fix =
        "Install the NVIDIA driver, or start the container with its GPUs (--gpus all).";
    let (status, fix) = match (error, pci_gpu_count) {
        (CudaError::Failed { code: CudaError::NOT_READY, .. }, _) => {
            (Status::Fail, MulticastFault::NotReady.get_remedy())
        }
        // A job that asked for no GPU sees none, and must not drain the node.
        (CudaError::Failed { code: CudaError::NO_DEVICE, .. }, _) => {
            (Status::Warn, "Check CUDA_VISIBLE_DEVICES, and that this job was given a GPU.")
        }
        (CudaError::Failed { .. }, _) => {
            (Status::Fail, "See `nvidia-smi`, and Xid lines in `dmesg`.")
        }
        (_, Ok(0)) => (Status::Warn, "NCCL needs a node with NVIDIA GPUs."),
        (_, Ok(_)) => (Status::Fail, install_fix),
        (_, Err(_)) => (Status::Unknown, install_fix),
    };
    Finding::new(status, "driver", evidence).with_fix(fix)
}

fn check_fabric(gpu: Gpu, fabric_state: Result<FabricState, NvmlError>) -> Finding {
    let check_name = format!("{gpu} fabric");
    let fabric_state = match fabric_state {
        Ok(fabric_state) => fabric_state,
        Err(error) => return Finding::new_unknown(check_name, error),
    };
    let fix = match fabric_state {
        FabricState::Absent | FabricState::Registered => {
            return Finding::new_ok(check_name, fabric_state);
        }
        FabricState::NotStarted | FabricState::InProgress => MulticastFault::NotReady.get_remedy(),
        FabricState::Failed(_) | FabricState::Unhealthy => MulticastFault::Fabric.get_remedy(),
        FabricState::Degraded => "Look for inactive links in `nvidia-smi nvlink --status`.",
    };
    Finding::new_warning(check_name, fabric_state).with_fix(fix)
}

fn check_bar1(gpu: Gpu, bar1_info: Result<Bar1Info, NvmlError>) -> Finding {
    let check_name = format!("{gpu} BAR1");
    let Bar1Info { total_bytes, free_bytes, .. } = match bar1_info {
        Ok(bar1_info) => bar1_info,
        Err(error) => return Finding::new_unknown(check_name, error),
    };
    let evidence = format!("{} MiB free of {} MiB", free_bytes / MIB, total_bytes / MIB);
    if free_bytes >= MIN_FREE_BAR1_BYTES {
        return Finding::new_ok(check_name, evidence);
    }
    Finding::new_warning(check_name, evidence).with_fix(
        "GPU memory registered with a NIC must fit in BAR1. Turn on resizable BAR in the \
         firmware if the GPU has it, or register less (NCCL_GRAPH_REGISTER=0).",
    )
}
